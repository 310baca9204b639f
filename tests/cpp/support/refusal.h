#pragma once

#include <functional>
#include <string>

#include "linfuse/error.h"

namespace linfuse::test {

/// The message with which `action` is refused.
inline std::string refusal_of(const std::function<void()>& action) {
  try {
    action();
  } catch (const InvalidArgument& error) {
    return error.what();
  }
  return "(it was not refused)";
}

}  // namespace linfuse::test
