// The choices that a thread has made. A GPU kernel's offer searches its tilings, which takes up to
// 5 µs, and a model asks about the same few layers again and again.
#pragma once

#include <cstddef>
#include <cstdint>
#include <unordered_map>

#include "dispatch/planner.h"

namespace linfuse {

class RecentChoices {
 public:
  /// What `choose()` gave for this problem on this device, or gives now.
  template <class Choose>
  Choice get(const Problem& problem, const DeviceInfo& device, const Choose& choose) {
    const Question question(problem, device);
    if (const auto found = known_.find(question); found != known_.end()) return found->second;
    const Choice choice = choose();
    if (known_.size() == kCapacity) known_.clear();
    known_.emplace(question, choice);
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
      for (Rows* rows :
           {&p.x, &p.weight.scales, &p.weight.zeros, &p.adapters.ids, &p.bias, &p.residual, &p.out,
            &p.base.values, &p.base.scales, &p.norm.weight, &p.norm.residual, &p.norm.sum}) {
        keep_alignment(rows->data);
      }
      for (WeightData::Part& part : p.weight.parts) keep_alignment(part.data);
      keep_alignment(p.weight.places);
      keep_alignment(p.weight.global_scales);
      keep_alignment(p.adapters.table);
    }

    bool operator==(const Question&) const = default;

    /// Of what tells a model's calls apart. Only `==` decides whether two are the same.
    [[nodiscard]] std::size_t hash() const {
      std::size_t hash = 0;
      for (const std::int64_t size : {problem_.tokens, problem_.k, problem_.n}) {
        hash = hash * 1'000'003 + size;
      }
      return hash;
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
    bool in_place_;
  };

  struct Hash {
    std::size_t operator()(const Question& question) const { return question.hash(); }
  };

  std::unordered_map<Question, Choice, Hash> known_;
};

}  // namespace linfuse
