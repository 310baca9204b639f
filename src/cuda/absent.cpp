// Stands in for the CUDA back end in a build without nvcc.
#include "core/device.h"
#include "cuda/capture.h"
#include "elementwise/tiles.h"
#include "linfuse/error.h"
#include "lora/embedding.h"
#include "lora/gather.h"
#include "lora/staged_adapter.h"
#include "matmul/plain_product.h"
#include "quant/dequantize.h"

namespace linfuse::cuda {
namespace {

[[noreturn]] void fail() {
  throw DeviceError(
      "a tensor is on a CUDA device, but linfuse was built for the CPU alone; "
      "build it again with nvcc on the PATH");
}

}  // namespace

DeviceInfo query_device(int /*index*/) { fail(); }

Buffer allocate(std::size_t /*bytes*/, int /*index*/) { fail(); }

void synchronize(int /*index*/, Stream /*stream*/) { fail(); }

void start_copy(void* /*destination*/, const void* /*source*/, std::size_t /*bytes*/, int /*index*/,
                Stream /*stream*/) {
  fail();
}

void dequantize(const Dequantization& /*job*/, int /*device*/, Stream /*stream*/) { fail(); }

bool is_capturing(int /*device*/, Stream /*stream*/) { fail(); }

Launch capture(int /*device*/, const Launch& /*launch*/) { fail(); }

Turns::Turns(int device) : device_(device) { fail(); }

void Turns::take(Stream /*stream*/, const Launch& /*launch*/) const { query_device(device_); }

}  // namespace linfuse::cuda

namespace linfuse::gather {

void run_on_cuda(const Product& /*product*/, const Stack& /*source*/, Stream /*stream*/) {
  cuda::fail();
}

void run_on_cuda(const Product& /*product*/, const Table& /*source*/, Stream /*stream*/) {
  cuda::fail();
}

}  // namespace linfuse::gather

namespace linfuse {

void elementwise::run_on_cuda(const TiledMap& /*job*/, Stream /*stream*/) { cuda::fail(); }

void run_on_cuda(const EmbeddingLora& /*job*/, Stream /*stream*/) { cuda::fail(); }

void stage_on_cuda(const StagedAdapter& /*adapter*/, Stream /*stream*/) { cuda::fail(); }

void run_on_cuda(const PlainProduct& /*product*/, Stream /*stream*/) { cuda::fail(); }

}  // namespace linfuse
