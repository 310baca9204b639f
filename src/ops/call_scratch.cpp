#include "ops/call_scratch.h"

#include "core/scratch.h"
#include "ops/describe_weight.h"

namespace linfuse {

CallScratch::CallScratch(const Check& check, Scratch scratch, std::size_t bytes)
    : check_(check),
      data_(bytes > 0 ? scratch.data : nullptr),
      footprint_({data_, 0, DType::kInt8}, 1, static_cast<std::int64_t>(bytes)) {
  const std::size_t available = scratch.data != nullptr ? scratch.bytes : 0;
  if (available < bytes) check.fail("scratch has ", available, " bytes, expected at least ", bytes);
}

void CallScratch::check_apart(std::string_view name, const Footprint& tensor) const {
  if (overlap(footprint_, tensor)) {
    check_.fail("scratch overlaps ", name, ", expected its own memory");
  }
}

void CallScratch::check_apart(std::string_view name,
                              const std::optional<TensorView>& tensor) const {
  if (tensor) check_apart(name, Footprint::span_of(*tensor));
}

void CallScratch::check_apart(const Problem& p) const {
  check_apart(p.has_base() ? "out" : "y", {p.out, p.tokens, p.columns()});
  check_apart("x", {p.x, p.tokens, p.k});
  check_apart("bias", {p.bias, 1, p.n});
  check_apart("residual", {p.residual, p.tokens, p.columns()});
  check_apart("adapter_ids", {p.adapters.ids, p.tokens, 1});
  check_apart("norm_weight", {p.norm.weight, 1, p.k});
  check_apart("norm_residual", {p.norm.residual, p.tokens, p.k});
  check_apart("norm_sum", {p.norm.sum, p.tokens, p.k});
  for_each_footprint(p.weight, p.k, p.x.dtype,
                     [&](const Footprint& array) { check_apart("weight", array); });
}

void* CallScratch::aligned() const {
  if (data_ == nullptr) return nullptr;
  const auto address = reinterpret_cast<std::uintptr_t>(data_);
  return static_cast<std::byte*>(data_) + (round_up(address, ScratchCarver::kAlignment) - address);
}

}  // namespace linfuse
