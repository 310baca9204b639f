// Shared memory by 32-bit address, and its barriers.
#pragma once

#include <cstdint>

namespace linfuse::cuda {

using SharedAddress = std::uint32_t;

__device__ __forceinline__ SharedAddress shared_address(const void* pointer) {
  return static_cast<SharedAddress>(__cvta_generic_to_shared(pointer));
}

template <class Value>
__device__ __forceinline__ const Value& shared_at(SharedAddress address) {
  return *static_cast<const Value*>(__cvta_shared_to_generic(address));
}

__device__ __forceinline__ void store_shared(SharedAddress address, float2 pair) {
  *static_cast<float2*>(__cvta_shared_to_generic(address)) = pair;
}

/// An fp32, an fp16, or else a bf16. A branch would end the stretch of code that the compiler can
/// interleave.
__device__ __forceinline__ float load_shared_float(SharedAddress address, bool is_fp32,
                                                   bool is_fp16) {
  float value;
  asm volatile(
      "{ .reg .pred wide, half; .reg .b16 bits; setp.ne.u32 wide, %2, 0; setp.ne.u32 half, %3, 0;"
      "  ld.shared.b16 bits, [%1]; mov.b32 %0, {0, bits};"
      "  @half cvt.f32.f16 %0, bits; @wide ld.shared.f32 %0, [%1]; }"
      : "=f"(value)
      : "r"(address), "r"(static_cast<int>(is_fp32)), "r"(static_cast<int>(is_fp16)));
  return value;
}

/// Four 8 x 8 matrices of 16-bit elements; lane 8m + r gives the address of row r of matrix m.
__device__ __forceinline__ void load_matrices(std::uint32_t (&out)[4], SharedAddress row) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(out[0]), "=r"(out[1]), "=r"(out[2]), "=r"(out[3])
               : "r"(row)
               : "memory");
}

__device__ __forceinline__ void load_matrices(std::uint32_t (&out)[2], SharedAddress row) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x2.shared.b16 {%0, %1}, [%2];"
               : "=r"(out[0]), "=r"(out[1])
               : "r"(row)
               : "memory");
}

/// A barrier among `threads` of a block. Barrier 0 is `__syncthreads`.
template <int kBarrier>
__device__ __forceinline__ void sync_threads(int threads) {
  asm volatile("bar.sync %0, %1;" ::"n"(kBarrier), "r"(threads) : "memory");
}

/// For all warps of the block, which come to it at different places in the code.
template <int kBarrier>
__device__ __forceinline__ void sync_from_anywhere() {
  asm volatile("barrier.sync %0;" ::"n"(kBarrier) : "memory");
}

/// Orders this thread's view of shared memory before what `wgmma` and TMA do there
/// next.
__device__ __forceinline__ void fence_async_proxy() {
#if __CUDA_ARCH__ >= 900
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
#endif
}

/// An mbarrier. Its phases alternate in parity, starting with 0.
class Barrier {
 public:
  __device__ __forceinline__ explicit Barrier(const std::uint64_t& storage)
      : address_(shared_address(&storage)) {}

  __device__ __forceinline__ static Barrier at(SharedAddress address) {
    Barrier barrier;
    barrier.address_ = address;
    return barrier;
  }

  __device__ __forceinline__ void init(int arrivals) const {
    asm volatile("mbarrier.init.shared.b64 [%0], %1;" ::"r"(address_), "r"(arrivals) : "memory");
  }

  __device__ __forceinline__ void arrive() const {
    asm volatile("{ .reg .b64 state; mbarrier.arrive.shared.b64 state, [%0]; }" ::"r"(address_)
                 : "memory");
  }

  /// Arrives once this thread's earlier `copy_async` calls have landed.
  __device__ __forceinline__ void arrive_after_copies() const {
    asm volatile("cp.async.mbarrier.arrive.noinc.shared.b64 [%0];" ::"r"(address_) : "memory");
  }

  /// Waits for the end of the latest phase of this parity; parity 1 passes on a new barrier.
  __device__ __forceinline__ void wait(std::uint32_t parity) const {
#if __CUDA_ARCH__ >= 900
#define LINFUSE_POLL "mbarrier.try_wait.parity.shared.b64"
#else
#define LINFUSE_POLL "mbarrier.test_wait.parity.shared.b64"
#endif
    std::uint32_t done = 0;
    do {
      asm volatile("{ .reg .pred p; " LINFUSE_POLL " p, [%1], %2; selp.u32 %0, 1, 0, p; }"
                   : "=r"(done)
                   : "r"(address_), "r"(parity)
                   : "memory");
    } while (done == 0);
#undef LINFUSE_POLL
  }

  [[nodiscard]] __device__ __forceinline__ SharedAddress address() const { return address_; }

 private:
  Barrier() = default;

  SharedAddress address_;
};

/// `sync_threads` on a barrier chosen at run time.
__device__ __forceinline__ void sync_threads(int barrier, int threads) {
  asm volatile("bar.sync %0, %1;" ::"r"(barrier), "r"(threads) : "memory");
}

}  // namespace linfuse::cuda
