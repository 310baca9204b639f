// The caller's scratch, checked for one call.
#pragma once

#include <cstddef>
#include <optional>
#include <string_view>

#include "core/check.h"
#include "core/footprint.h"
#include "core/problem.h"

namespace linfuse {

class CallScratch {
 public:
  /// Refuses less than `bytes`. The call gets those alone.
  CallScratch(const Check& check, Scratch scratch, std::size_t bytes);

  /// These refuse scratch that overlaps a tensor of the call.
  void check_apart(std::string_view name, const Footprint& tensor) const;
  void check_apart(std::string_view name, const std::optional<TensorView>& tensor) const;
  void check_apart(const Problem& problem) const;

  /// As a kernel gets it. A choice's bytes leave room for this.
  [[nodiscard]] void* aligned() const;

 private:
  Check check_;
  void* data_;
  Footprint footprint_;
};

}  // namespace linfuse
