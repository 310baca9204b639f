// Stands in for the CUDA back end in a build without nvcc.
#include "core/backend.h"
#include "linfuse/error.h"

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

void* address_of_pinned(const void* /*memory*/, int /*index*/) { fail(); }

void start_copy(void* /*destination*/, const void* /*source*/, std::size_t /*bytes*/, int /*index*/,
                Stream /*stream*/) {
  fail();
}

void run(const Dequantization& /*job*/, Stream /*stream*/) { fail(); }
void run(const EmbeddingLora& /*job*/, Stream /*stream*/) { fail(); }
void run(const Normalization& /*job*/, Stream /*stream*/) { fail(); }
void run(const Packing& /*job*/, Stream /*stream*/) { fail(); }
void run(const PlainProduct& /*job*/, Stream /*stream*/) { fail(); }
void run(const SlotWrite& /*job*/, Stream /*stream*/) { fail(); }
void run(const StagedAdapter& /*job*/, Stream /*stream*/) { fail(); }
void run(const Unpacking& /*job*/, Stream /*stream*/) { fail(); }
void run(const elementwise::TiledMap& /*job*/, Stream /*stream*/) { fail(); }

void run(const gather::Product& /*product*/, const gather::Stack& /*source*/, Stream /*stream*/) {
  fail();
}

void run(const gather::Product& /*product*/, const gather::Table& /*source*/, Stream /*stream*/) {
  fail();
}

bool is_capturing(int /*device*/, Stream /*stream*/) { fail(); }

Launch capture(int /*device*/, const Launch& /*launch*/) { fail(); }

StreamOrder::StreamOrder(int device) : device_(device) { fail(); }

void StreamOrder::take(Stream /*stream*/, const Launch& /*launch*/) const { query_device(device_); }

}  // namespace linfuse::cuda
