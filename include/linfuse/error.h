#pragma once

#include <stdexcept>

#include "linfuse/export.h"

namespace linfuse {

/// A call was refused, and nothing has been changed.
class LINFUSE_API InvalidArgument : public std::invalid_argument {
 public:
  using std::invalid_argument::invalid_argument;
};

/// The CUDA runtime or cuBLASLt failed, or this build has no CUDA back end.
class LINFUSE_API DeviceError : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

class LINFUSE_API DeviceOutOfMemory : public DeviceError {
 public:
  using DeviceError::DeviceError;
};

}  // namespace linfuse
