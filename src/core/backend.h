// Everything that portable code asks of a back end, apart from the kernels of the planner's lists.
// backend_without_cuda.cpp stands in for the CUDA half in a build without nvcc.
#pragma once

#include <cstddef>
#include <functional>
#include <memory>

#include "core/device.h"

namespace linfuse {

struct Dequantization;
struct EmbeddingLora;
struct Normalization;
struct Packing;
struct PlainProduct;
struct SlotWrite;
struct StagedAdapter;
struct Unpacking;

namespace elementwise {
struct TiledMap;
}

namespace gather {
struct Product;
struct Stack;
struct Table;
}  // namespace gather

namespace cpu {

void run(const Normalization& job);
void run(const gather::Product& product, const gather::Stack& source);
void run(const gather::Product& product, const gather::Table& source);

/// The Highway target that the tuned kernels run on here, such as "AVX2".
const char* vector_target();

}  // namespace cpu

namespace cuda {

DeviceInfo query_device(int index);
Buffer allocate(std::size_t bytes, int index);
/// Either side may be on the host.
void start_copy(void* destination, const void* source, std::size_t bytes, int index, Stream stream);
void synchronize(int index, Stream stream);
/// Where a GPU's kernels find this host memory; null unless it is pinned.
void* address_of_pinned(const void* memory, int index);

// Each launches a job on the device that it names.
void run(const Dequantization& job, Stream stream);
void run(const EmbeddingLora& job, Stream stream);
void run(const Normalization& job, Stream stream);
void run(const Packing& job, Stream stream);
void run(const PlainProduct& product, Stream stream);
void run(const SlotWrite& job, Stream stream);
void run(const StagedAdapter& adapter, Stream stream);
void run(const Unpacking& job, Stream stream);
void run(const elementwise::TiledMap& job, Stream stream);
void run(const gather::Product& product, const gather::Stack& source, Stream stream);
void run(const gather::Product& product, const gather::Table& source, Stream stream);

using Launch = std::function<void(Stream)>;

bool is_capturing(int device, Stream stream);

/// Records what `launch` puts on a stream as a CUDA graph, without running it. Returns its replay.
Launch capture(int device, const Launch& launch);

/// Orders the users of some memory, whichever streams they are on. Its end waits for the last.
class StreamOrder {
 public:
  explicit StreamOrder(int device);

  void take(Stream stream, const Launch& launch) const;

 private:
  int device_ = 0;
  std::shared_ptr<void> event_;
};

}  // namespace cuda
}  // namespace linfuse
