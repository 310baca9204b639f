// Stands in for the library of an NVIDIA driver that is too old for any build of ours.
// NOLINTNEXTLINE(readability-identifier-naming): the driver's own name
extern "C" [[gnu::visibility("default")]] int cuDriverGetVersion(int* version) {
  *version = 11040;
  return 0;
}
