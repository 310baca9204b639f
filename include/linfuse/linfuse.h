// The whole public C++ API.
#pragma once

#include "linfuse/adapter_pool.h"
#include "linfuse/borrowed_lora.h"
#include "linfuse/error.h"
#include "linfuse/executor.h"
#include "linfuse/graph.h"
#include "linfuse/info.h"
#include "linfuse/linear.h"
#include "linfuse/matmul.h"
#include "linfuse/memory.h"
#include "linfuse/moe.h"
#include "linfuse/program.h"
#include "linfuse/tensor.h"
#include "linfuse/weight.h"
