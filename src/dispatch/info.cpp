#include "linfuse/info.h"

#include "cpu/kernels.h"
#include "dispatch/kernel_list.h"

namespace linfuse {

std::vector<std::string_view> kernel_names() {
  std::vector<std::string_view> names;
  for (const Kernel* kernel : kernel_list()) names.push_back(kernel->name);
  return names;
}

std::vector<std::pair<std::string, std::string>> build_info() {
  return {{"version", LINFUSE_VERSION},
          {"cuda", LINFUSE_CUDA_BUILD},
          {"cpu vectors", cpu::vector_target()}};
}

}  // namespace linfuse
