// The C++ objects that Python holds, each by a number.
#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <mutex>

#include "linfuse/error.h"

namespace linfuse::binding {

template <class T>
class Handles {
 public:
  static std::int64_t add(std::shared_ptr<T> object) {
    Handles& all = instance();
    const std::lock_guard lock(all.mutex_);
    all.objects_[++all.last_handle_] = std::move(object);
    return all.last_handle_;
  }

  static std::shared_ptr<T> find(std::int64_t handle) {
    Handles& all = instance();
    const std::lock_guard lock(all.mutex_);
    const auto found = all.objects_.find(handle);
    if (found == all.objects_.end())
      throw InvalidArgument("linfuse: the object has been destroyed");
    return found->second;
  }

  static void remove(std::int64_t handle) {
    // Freeing a tensor may take Python's lock, so the object outlives ours.
    const std::shared_ptr<T> object = find(handle);
    const std::lock_guard lock(instance().mutex_);
    instance().objects_.erase(handle);
  }

 private:
  /// Never destroyed: at exit, PyTorch's allocators may be gone before it.
  static Handles& instance() {
    static auto* const all = new Handles;
    return *all;
  }

  std::mutex mutex_;
  std::int64_t last_handle_ = 0;
  std::map<std::int64_t, std::shared_ptr<T>> objects_;
};

}  // namespace linfuse::binding
