#include "core/profiler_range.h"

#ifdef LINFUSE_WITH_NVTX
#include <nvtx3/nvToolsExt.h>

#include "core/check.h"
#endif

namespace linfuse {

#ifdef LINFUSE_WITH_NVTX

namespace {

/// Null unless a profiler is listening.
nvtxDomainHandle_t domain() {
  static auto* const handle = nvtxDomainCreateA("linfuse");
  return handle;
}

}  // namespace

ProfilerRange::ProfilerRange(std::string_view operation, std::string_view kernel) {
  if (domain() == nullptr) return;
  const std::string name = concat(operation, kernel.empty() ? "" : ": ", kernel);
  const nvtxEventAttributes_t attributes{.version = NVTX_VERSION,
                                         .size = sizeof(nvtxEventAttributes_t),
                                         .messageType = NVTX_MESSAGE_TYPE_ASCII,
                                         .message = {.ascii = name.c_str()}};
  nvtxDomainRangePushEx(domain(), &attributes);
}

ProfilerRange::~ProfilerRange() {
  if (domain() != nullptr) nvtxDomainRangePop(domain());
}

#else

ProfilerRange::ProfilerRange(std::string_view /*operation*/, std::string_view /*kernel*/) {}

ProfilerRange::~ProfilerRange() = default;

#endif

}  // namespace linfuse
