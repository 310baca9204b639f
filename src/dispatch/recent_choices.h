// The choices that a thread has made. A GPU kernel's offer searches its tilings, which takes up to
// 5 µs, and a model asks about the same few layers again and again.
#pragma once

#include <cstddef>
#include <cstdint>
#include <string>
#include <string_view>
#include <type_traits>
#include <unordered_map>

#include "dispatch/planner.h"

namespace linfuse {

class RecentChoices {
 public:
  /// What `choose()` gave for this problem on this device, or gives now.
  template <class Choose>
  Choice get(const Problem& problem, const DeviceInfo& device, const Choose& choose) {
    const Question question(problem, device);
    if (const auto found = known_.find(question.bytes()); found != known_.end())
      return found->second;
    const Choice choice = choose();
    if (known_.size() == kCapacity) known_.clear();
    known_.emplace(question.bytes(), choice);
    return choice;
  }

 private:
  static constexpr std::size_t kCapacity = 1024;

  /// The whole problem, so that a new field can't be left out. Of an address, an offer may use only
  /// whether it is null and how it is aligned.
  class Question {
   public:
    Question(const Problem& problem, const DeviceInfo& device)
        : problem_(problem), device_(device), in_place_(problem.residual.data == problem.out.data) {
      Problem& p = problem_;
      for (Rows* rows : {&p.x, &p.weight.scales, &p.weight.zeros, &p.adapters.ids, &p.bias,
                         &p.residual, &p.out, &p.base.values, &p.base.scales}) {
        keep_alignment(rows->data);
      }
      for (WeightData::Part& part : p.weight.parts) keep_alignment(part.data);
      keep_alignment(p.weight.places);
      keep_alignment(p.adapters.table);
      // Stray bytes of padding can only make equal questions look different.
#if __has_builtin(__builtin_clear_padding)
      __builtin_clear_padding(this);
#endif
    }

    [[nodiscard]] std::string_view bytes() const {
      static_assert(std::is_trivially_copyable_v<Question>);
      return {reinterpret_cast<const char*>(this), sizeof(Question)};
    }

   private:
    template <class T>
    static void keep_alignment(T*& pointer) {
      constexpr std::uintptr_t kWidest = 256;
      if (pointer == nullptr) return;
      // NOLINTNEXTLINE(performance-no-int-to-ptr)
      pointer = reinterpret_cast<T*>(reinterpret_cast<std::uintptr_t>(pointer) % kWidest + kWidest);
    }

    Problem problem_;
    DeviceInfo device_;
    [[maybe_unused]] bool in_place_;  ///< read only as bytes
  };

  struct Hash : std::hash<std::string_view> {
    using is_transparent = void;  // NOLINT(readability-identifier-naming)
  };

  std::unordered_map<std::string, Choice, Hash, std::equal_to<>> known_;
};

}  // namespace linfuse
