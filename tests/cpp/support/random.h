#pragma once

#include <cstdint>
#include <initializer_list>

namespace linfuse::test {

/// SplitMix64: unlike <random>'s distributions, it gives the same cases with every library.
class Random {
 public:
  explicit Random(std::uint64_t seed) : state_(seed) { state_ = next(); }

  std::uint64_t next() {
    std::uint64_t bits = state_ += 0x9E3779B97F4A7C15U;
    bits = (bits ^ (bits >> 30U)) * 0xBF58476D1CE4E5B9U;
    bits = (bits ^ (bits >> 27U)) * 0x94D049BB133111EBU;
    return bits ^ (bits >> 31U);
  }

  /// Both ends included.
  int between(int low, int high) {
    return low + static_cast<int>(((next() >> 32U) * (high - low + 1)) >> 32U);
  }
  bool one_in(int count) { return between(1, count) == 1; }
  /// From -1 to 1.
  float uniform() { return static_cast<float>(between(-(1 << 23), 1 << 23)) * 0x1p-23F; }

  template <class T>
  T pick(std::initializer_list<T> choices) {
    return choices.begin()[between(0, static_cast<int>(choices.size()) - 1)];
  }

 private:
  std::uint64_t state_;
};

}  // namespace linfuse::test
