#include "lora/gather.h"

namespace linfuse::gather {

std::size_t shrunk_bytes(std::int64_t tokens, std::int64_t rank) {
  return static_cast<std::size_t>(tokens * rank) * sizeof(float);
}

Rows shrunk_in(const Check& check, Scratch scratch, std::int64_t tokens, std::int64_t rank) {
  const std::size_t available = scratch.data != nullptr ? scratch.bytes : 0;
  if (available < shrunk_bytes(tokens, rank)) {
    check.fail("scratch has ", available, " bytes, expected at least ", shrunk_bytes(tokens, rank));
  }
  return {.data = scratch.data, .stride = rank, .dtype = DType::kFloat32};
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
