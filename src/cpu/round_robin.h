#pragma once

namespace linfuse::cpu {

/// Deals tasks out to a team without communication: every thread walks the same list of tasks, and
/// does those that it can `take`.
class RoundRobin {
 public:
  RoundRobin(int thread, int threads) : wait_(thread), threads_(threads) {}

  bool take() {
    const bool mine = wait_ == 0;
    wait_ = (mine ? threads_ : wait_) - 1;
    return mine;
  }

 private:
  int wait_;
  int threads_;
};

}  // namespace linfuse::cpu
