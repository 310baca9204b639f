// The ops behind python/linfuse/_pool.py. Python holds each AdapterPool by a number.
#include <torch/csrc/stable/library.h>

#include <memory>
#include <tuple>

#include "errors.h"
#include "handles.h"
#include "operands.h"
#include "streams.h"

namespace linfuse::binding {
namespace {

using Pools = Handles<AdapterPool>;
using PreparedAdapters = Handles<PreparedAdapter>;

/// Returns the handle, and the table and fields of LINFUSE_POOL_SCHEMA.
std::tuple<std::int64_t, Tensor, Ints> pool_create_op(std::int64_t k, const Ints& widths,
                                                      std::int64_t slots, std::int64_t max_rank,
                                                      bool reserve, std::int64_t experts,
                                                      const Tensor& like) {
  const TensorView example = Arguments("AdapterPool").view("dtype", like);
  // A pool's first allocation is its table.
  const auto table = std::make_shared<Buffer>();
  auto pool =
      std::make_shared<AdapterPool>(PoolOptions{.k = k,
                                                .widths = widths,
                                                .slots = slots,
                                                .max_rank = max_rank,
                                                .dtype = example.dtype,
                                                .device = example.device,
                                                .stream = current_stream(example.device),
                                                .allocator =
                                                    [table](std::size_t bytes, Device device) {
                                                      Buffer buffer =
                                                          allocate_tensor(bytes, device);
                                                      if (!*table) *table = buffer;
                                                      return buffer;
                                                    },
                                                .reserve = reserve,
                                                .experts = experts});
  Ints spec = PoolOperands::fields_of(pool->view());
  return {Pools::add(std::move(pool)), tensor_of(*table), std::move(spec)};
}

/// The bits of `given` say which tensors a slice has.
enum Given : std::int64_t { kFactors = 1, kGain = 2, kBias = 4 };

/// `tensors` has each slice's a and b, gain and bias in turn, as far as they are `given`.
std::vector<std::optional<AdapterSlice>> slices_of(const Arguments& arguments, const Ints& given,
                                                   const std::vector<Tensor>& tensors,
                                                   const std::vector<double>& scales) {
  std::vector<std::optional<AdapterSlice>> slices(given.size());
  std::size_t taken = 0;
  const auto next = [&](std::string_view name) {
    return arguments.view(name, tensors.at(taken++));
  };
  for (std::size_t index = 0; index < slices.size(); ++index) {
    if ((given[index] & kFactors) == 0) continue;
    AdapterSlice slice{next("a"), next("b"), static_cast<float>(scales.at(index))};
    if ((given[index] & kGain) != 0) slice.gain = next("gain");
    if ((given[index] & kBias) != 0) slice.bias = next("bias");
    slices[index] = slice;
  }
  return slices;
}

std::int64_t pool_prepare_op(std::int64_t handle, const Ints& given,
                             const std::vector<Tensor>& tensors, const std::vector<double>& scales,
                             bool pinned) {
  const std::shared_ptr<AdapterPool> pool = Pools::find(handle);
  const auto slices = slices_of(Arguments("AdapterPool.load"), given, tensors, scales);
  return PreparedAdapters::add(std::make_shared<PreparedAdapter>(
      pool->prepare(slices, pinned ? allocate_pinned_tensor : allocate_tensor,
                    current_stream(pool->view().device))));
}

void pool_load_op(std::int64_t handle, std::int64_t slot, std::int64_t adapter) {
  const std::shared_ptr<AdapterPool> pool = Pools::find(handle);
  pool->load(slot, *PreparedAdapters::find(adapter), current_stream(pool->view().device));
}

void pool_set_op(std::int64_t handle, std::int64_t slot, const Ints& given,
                 const std::vector<Tensor>& tensors, const std::vector<double>& scales) {
  const std::shared_ptr<AdapterPool> pool = Pools::find(handle);
  pool->set(slot, slices_of(Arguments("AdapterPool.set"), given, tensors, scales),
            current_stream(pool->view().device));
}

void prepared_destroy_op(std::int64_t adapter) { PreparedAdapters::remove(adapter); }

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
      "pool_create(int k, int[] widths, int slots, int max_rank, bool reserve, int experts, "
      "Tensor like) -> (int, Tensor, int[])");
  m.def(
      "pool_prepare(int pool, int[] given, Tensor[] tensors, float[] scales, bool pinned) -> int");
  m.def("pool_load(int pool, int slot, int adapter) -> ()");
  m.def("pool_set(int pool, int slot, int[] given, Tensor[] tensors, float[] scales) -> ()");
  m.def("prepared_destroy(int adapter) -> ()");
  m.def("pool_unload(int pool, int slot) -> ()");
  m.def("pool_bytes(int pool) -> int");
  m.def("pool_destroy(int pool) -> ()");
}

STABLE_TORCH_LIBRARY_IMPL(linfuse, CompositeExplicitAutograd, m) {
  m.impl("pool_create", LINFUSE_BOX(&pool_create_op));
  m.impl("pool_prepare", LINFUSE_BOX(&pool_prepare_op));
  m.impl("prepared_destroy", LINFUSE_BOX(&prepared_destroy_op));
  m.impl("pool_load", LINFUSE_BOX(&pool_load_op));
  m.impl("pool_set", LINFUSE_BOX(&pool_set_op));
  m.impl("pool_unload", LINFUSE_BOX(&pool_unload_op));
  m.impl("pool_bytes", LINFUSE_BOX(&pool_bytes_op));
  m.impl("pool_destroy", LINFUSE_BOX(&pool_destroy_op));
}

}  // namespace linfuse::binding
