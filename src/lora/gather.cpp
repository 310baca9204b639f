#include "lora/gather.h"

namespace linfuse::gather {

std::size_t shrunk_bytes(std::int64_t tokens, std::int64_t rank) {
  return static_cast<std::size_t>(tokens * rank) * sizeof(float);
}

Rows shrunk_in(const Check& check, const CallScratch& scratch, std::int64_t rank) {
  if (!is_aligned(scratch.data(), 16)) {
    check.fail("scratch is at ", scratch.data(), ", expected a multiple of 16");
  }
  return {.data = scratch.data(), .stride = rank, .dtype = DType::kFloat32};
}

template <class Source>
void run(const Product& product, const Source& source, Stream stream) {
  if (product.tokens == 0 || product.max_outputs == 0) return;
  if (product.device.type == DeviceType::kCuda) {
    run_on_cuda(product, source, stream);
  } else {
    run_on_cpu(product, source);
  }
}

template void run(const Product&, const Stack&, Stream);
template void run(const Product&, const Table&, Stream);

}  // namespace linfuse::gather
