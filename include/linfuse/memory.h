#pragma once

#include <cstddef>
#include <functional>
#include <memory>

#include "linfuse/tensor.h"

namespace linfuse {

/// Memory on some device, released with its last owner.
using Buffer = std::shared_ptr<void>;

/// Returns `bytes` on `device`, aligned to at least 16 bytes, or throws.
using Allocator = std::function<Buffer(std::size_t bytes, Device device)>;

/// The default allocator: aligned `new` or `cudaMalloc`.
LINFUSE_API Buffer allocate(std::size_t bytes, Device device);

}  // namespace linfuse
