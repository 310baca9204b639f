#include "support/backend.h"

#include <bit>
#include <cstdint>
#include <cstdlib>
#include <cstring>
#include <string>

#include "core/check.h"
#include "core/portable.h"

namespace linfuse::test {
namespace {

constexpr std::size_t kAlignment = 256;
constexpr std::size_t kFenceBytes = 1024;

class CpuBackend final : public Backend {
 public:
  CpuBackend() : Backend(Device{}) {}

  [[nodiscard]] Stream stream() const override { return nullptr; }
  void fill(void* destination, int byte, std::size_t bytes) override {
    std::memset(destination, byte, bytes);
  }
  void upload(void* destination, const void* source, std::size_t bytes) override {
    std::memcpy(destination, source, bytes);
  }
  void download(void* destination, const void* source, std::size_t bytes) override {
    std::memcpy(destination, source, bytes);
  }
  std::function<void()> capture(const std::function<void()>& launch) override { return launch; }
};

bool is_wanted(std::string_view kernel) {
  const char* wanted = std::getenv("LINFUSE_TEST_KERNELS");
  return wanted == nullptr ||
         concat(',', wanted, ',').find(concat(',', kernel, ',')) != std::string::npos;
}

}  // namespace

Backend* Backend::find(DeviceType type) {
  static CpuBackend cpu;
  return type == DeviceType::kCpu ? &cpu : find_cuda_backend();
}

std::vector<std::string_view> Backend::kernels() const {
  std::vector<std::string_view> names = kernel_names();
  std::erase_if(names, [&](std::string_view name) {
    return !name.starts_with(device_.type == DeviceType::kCpu ? "cpu_" : "cuda_") ||
           !is_wanted(name);
  });
  return names;
}

Buffer Backend::take(std::size_t bytes) {
  const std::size_t size = std::bit_ceil(bytes + kAlignment);
  const std::lock_guard lock(spare_mutex_);
  std::vector<Buffer>& spare = spare_[size];
  if (spare.empty()) spare.push_back(allocate(size, device_));
  const Buffer block = spare.back();
  spare.pop_back();
  const auto address = reinterpret_cast<std::uintptr_t>(block.get());
  return {static_cast<std::byte*>(block.get()) + (round_up(address, kAlignment) - address),
          [this, &spare, block](void* /*memory*/) {
            const std::lock_guard returning(spare_mutex_);
            spare.push_back(block);
          }};
}

Allocator Backend::fenced_allocator() {
  return [this](std::size_t bytes, Device /*device*/) {
    const Buffer block = take(bytes + 2 * kFenceBytes);
    fill(block.get(), 0xFF, bytes + 2 * kFenceBytes);
    return Buffer(block, static_cast<std::byte*>(block.get()) + kFenceBytes);
  };
}

}  // namespace linfuse::test
