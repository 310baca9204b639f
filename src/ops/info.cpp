#include "linfuse/info.h"

#include "core/backend.h"
#include "dispatch/kernel_list.h"
#include "formats/format_info.h"

namespace linfuse {

std::vector<std::string_view> kernel_names() {
  std::vector<std::string_view> names;
  for (const Kernel* kernel : kernel_list()) names.push_back(kernel->name);
  return names;
}

std::vector<FormatDescription> formats() {
  std::vector<FormatDescription> all(kFormats.size());
  for (const Format format : kFormats) {
    const FormatInfo info = info_of(format);
    all.at(static_cast<std::size_t>(format)) = {info.name,
                                                format == Format::kDense ? 0 : info.bits,
                                                info.code_dtype(),
                                                info.has_zero_points(),
                                                info.quantizes_inputs,
                                                info.group_size,
                                                info.scales};
  }
  return all;
}

std::vector<std::pair<std::string, std::string>> build_info() {
  return {{"version", LINFUSE_VERSION},
          {"cuda", LINFUSE_CUDA_BUILD},
          {"cpu vectors", cpu::vector_target()}};
}

}  // namespace linfuse
