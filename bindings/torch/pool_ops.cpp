// The ops behind python/linfuse/pool.py. Python holds each AdapterPool by a number.
#include <torch/csrc/stable/library.h>

#include <memory>
#include <tuple>

#include "convert.h"
#include "handles.h"

namespace linfuse::binding {
namespace {

using Pools = Handles<AdapterPool>;

/// Returns the handle, the table and the spec that the layer ops take.
std::tuple<std::int64_t, Tensor, Ints> pool_create_op(std::int64_t k, const Ints& widths,
                                                      std::int64_t slots, std::int64_t max_rank,
                                                      const Tensor& like) {
  const TensorView example = Arguments("AdapterPool").view("dtype", like);
  // A pool's first allocation is its table.
  const auto table = std::make_shared<Buffer>();
  auto pool = std::make_shared<AdapterPool>(
      PoolOptions{.k = k,
                  .widths = widths,
                  .slots = slots,
                  .max_rank = max_rank,
                  .dtype = example.dtype,
                  .device = example.device,
                  .stream = current_stream(example.device),
                  .allocator = [table](std::size_t bytes, Device device) {
                    Buffer buffer = allocate_tensor(bytes, device);
                    if (!*table) *table = buffer;
                    return buffer;
                  }});
  Ints spec = pool_spec(pool->view());
  return {Pools::add(std::move(pool)), tensor_of(*table), std::move(spec)};
}

/// `a`, `b` and `scales` have an entry for each slice whose `present` is not 0.
void pool_load_op(std::int64_t handle, std::int64_t slot, const Ints& present,
                  const std::vector<Tensor>& a, const std::vector<Tensor>& b,
                  const std::vector<double>& scales) {
  const Arguments arguments("AdapterPool.load");
  const std::shared_ptr<AdapterPool> pool = Pools::find(handle);
  std::vector<std::optional<AdapterSlice>> slices(present.size());
  for (std::size_t slice = 0, next = 0; slice < slices.size(); ++slice) {
    if (present[slice] == 0) continue;
    slices[slice] = {.a = arguments.view("a", a.at(next)),
                     .b = arguments.view("b", b.at(next)),
                     .scale = static_cast<float>(scales.at(next))};
    ++next;
  }
  pool->load(slot, slices, current_stream(pool->view().device));
}

void pool_unload_op(std::int64_t handle, std::int64_t slot) {
  const std::shared_ptr<AdapterPool> pool = Pools::find(handle);
  pool->unload(slot, current_stream(pool->view().device));
}

std::int64_t pool_bytes_op(std::int64_t handle) {
  return static_cast<std::int64_t>(Pools::find(handle)->bytes());
}

void pool_destroy_op(std::int64_t handle) { Pools::remove(handle); }

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(linfuse, m) {
  m.def(
      "pool_create(int k, int[] widths, int slots, int max_rank, Tensor like) -> "
      "(int, Tensor, int[])");
  m.def(
      "pool_load(int pool, int slot, int[] present, Tensor[] a, Tensor[] b, float[] scales) -> ()");
  m.def("pool_unload(int pool, int slot) -> ()");
  m.def("pool_bytes(int pool) -> int");
  m.def("pool_destroy(int pool) -> ()");
}

STABLE_TORCH_LIBRARY_IMPL(linfuse, CompositeExplicitAutograd, m) {
  m.impl("pool_create", TORCH_BOX(&pool_create_op));
  m.impl("pool_load", TORCH_BOX(&pool_load_op));
  m.impl("pool_unload", TORCH_BOX(&pool_unload_op));
  m.impl("pool_bytes", TORCH_BOX(&pool_bytes_op));
  m.impl("pool_destroy", TORCH_BOX(&pool_destroy_op));
}

}  // namespace linfuse::binding
