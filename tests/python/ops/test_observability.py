"""The log of plans, and the ranges that a profiler sees."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from linfuse import _native

CALLS = """
import torch, linfuse
from linfuse.compat import punica
x = torch.ones(3, 64)
w = linfuse.pack(torch.ones(8, 64), "int4", group_size=32)
pool = linfuse.AdapterPool(64, [8], max_rank=4)
pool.load(0, torch.ones(2, 64), torch.ones(8, 2))
y = linfuse.linear(x, w, adapters=pool, adapter_ids=torch.zeros(3).int())
linfuse.add_lora(y, x, pool, torch.zeros(3).int(), kernel="cpu_reference")
linfuse.matmul(x.expand(2, 3, 64), torch.ones(2, 64, 5), kernel="cpu_reference")
punica.bgmv(y, x, torch.ones(1, 1, 8, 64), torch.zeros(3).int(), 0, 1.0)
linfuse.explain(x, w)
"""

# NVTX loads the library that a variable names, as it does for a real profiler.
PROFILER = r"""
#define NVTX_NO_IMPL
#include <nvtx3/nvToolsExt.h>
#include <stdio.h>

static nvtxDomainHandle_t create(const char* name) { return (nvtxDomainHandle_t)name; }
static int push(nvtxDomainHandle_t domain, const nvtxEventAttributes_t* range) {
  return fprintf(stderr, "range %s/%s", (const char*)domain, range->message.ascii);
}
static int pop(nvtxDomainHandle_t domain) { return fprintf(stderr, " ended\n"); }

int InitializeInjectionNvtx2(NvtxGetExportTableFunc_t get_table) {
  const NvtxExportTableCallbacks* callbacks = get_table(NVTX_ETID_CALLBACKS);
  NvtxFunctionTable table;
  unsigned size;
  callbacks->GetModuleFunctionTable(NVTX_CB_MODULE_CORE2, &table, &size);
  *table[NVTX_CBID_CORE2_DomainCreateA] = (NvtxFunctionPointer)create;
  *table[NVTX_CBID_CORE2_DomainRangePushEx] = (NvtxFunctionPointer)push;
  *table[NVTX_CBID_CORE2_DomainRangePop] = (NvtxFunctionPointer)pop;
  return 1;
}
"""


def lines_printed(prefix, **variables):
    result = subprocess.run(
        [sys.executable, "-c", CALLS],
        env=os.environ | variables,
        capture_output=True,
        text=True,
        check=True,
    )
    lines = result.stderr.splitlines()
    return [line.removeprefix(prefix) for line in lines if line.startswith(prefix)]


def test_each_call_that_runs_logs_its_plan_only_when_asked():
    logged = [line.split(" -> ") for line in lines_printed("linfuse: ", LINFUSE_LOG_PLANS="1")]
    assert [(call, plan.split()[0]) for call, plan in logged] == [
        ("linear cpu float32 tokens=3 k=64 n=8 weight=int4 group_size=32 max_rank=4", "cpu_decode"),
        ("add_lora cpu float32 tokens=3 k=64 n=8 max_rank=4", "cpu_reference"),
        ("matmul cpu float32 batch=2 m=3 k=64 n=5", "cpu_reference"),
        ("add_lora cpu float32 tokens=3 k=64 n=8 rank=64", "cpu_gather"),
    ]
    assert lines_printed("linfuse: ", LINFUSE_LOG_PLANS="0") == []


@pytest.mark.skipif(
    _native.build_info()["cuda"] == "none" or not shutil.which("nvcc"),
    reason="NVTX comes with the CUDA toolkit",
)
def test_a_profiler_sees_each_call_by_name(tmp_path):
    headers = Path(shutil.which("nvcc")).resolve().parents[1] / "include"
    profiler = tmp_path / "profiler.so"
    build = ["gcc", "-shared", "-fPIC", f"-I{headers}", "-o", profiler, "-xc", "-"]
    subprocess.run(build, input=PROFILER, text=True, check=True)
    assert lines_printed("range linfuse/", NVTX_INJECTION64_PATH=str(profiler)) == [
        "pack ended",
        "AdapterPool.prepare ended",
        "AdapterPool.load ended",
        "linear: cpu_decode ended",
        "add_lora: cpu_reference ended",
        "matmul: cpu_reference ended",
        "add_lora: cpu_gather ended",
    ]
