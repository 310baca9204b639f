// PyTorch turns every C++ exception into a RuntimeError. python/linfuse/_native.py gives ours their
// types back, by the tags that they get here.
#pragma once

#include <torch/csrc/stable/library.h>

#include <new>
#include <stdexcept>
#include <string>

#include "linfuse/error.h"

namespace linfuse::binding {

template <void (*kOp)(StableIValue*, std::uint64_t, std::uint64_t)>
void tagged(StableIValue* stack, std::uint64_t inputs, std::uint64_t outputs) {
  try {
    kOp(stack, inputs, outputs);
  } catch (const InvalidArgument& error) {
    throw std::runtime_error(std::string("linfuse refused: ") + error.what());
  } catch (const DeviceOutOfMemory& error) {
    throw std::runtime_error(std::string("linfuse is out of memory ") + error.what());
  } catch (const std::bad_alloc&) {
    throw std::runtime_error("linfuse is out of memory on the CPU");
  }
}

}  // namespace linfuse::binding

/// TORCH_BOX, with tagged errors.
#define LINFUSE_BOX(op) &linfuse::binding::tagged<&TORCH_BOX(op)>
