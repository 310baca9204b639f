"""Measure load_model's peak host memory, in a process of its own. Linux only.

The bound is the loaded model plus two of the checkpoint's largest tensors in fp32.
"""

import argparse
import re
import time
from pathlib import Path

import torch

from linfuse._cli.argument_types import DTYPES
from linfuse._cli.format_options import add_format_options, format_options
from linfuse._formats import QUANTIZED_FORMATS
from linfuse._hf import load_model
from linfuse._hf.checkpoint.reader import Checkpoint
from linfuse.weight import Weight

MIB = 2**20


def resident_bytes(field: str) -> int:
    """These count the pages of mapped files too."""
    match = re.search(rf"{field}:\s+(\d+) kB", Path("/proc/self/status").read_text())
    assert match is not None
    return int(match[1]) * 1024


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="a Hugging Face Hub name, or a folder")
    parser.add_argument("--weights", choices=QUANTIZED_FORMATS)
    add_format_options(parser)
    parser.add_argument("--dtype", choices=DTYPES)
    args = parser.parse_args()

    # This also imports the model's code, which is not the loader's memory.
    largest = max(p.numel() for p in Checkpoint(args.model).skeleton.parameters())
    options = format_options(args)
    Path("/proc/self/clear_refs").write_text("5")  # Resets the peak.
    before, start = resident_bytes("VmRSS"), time.perf_counter()
    model = load_model(args.model, args.weights, None, DTYPES.get(args.dtype), "cpu", **options)
    peak, seconds = resident_bytes("VmHWM") - before, time.perf_counter() - start

    weights = (value for module in model.modules() for value in vars(module).values())
    size = sum(weight.nbytes for weight in weights if isinstance(weight, Weight))
    size += sum(tensor.nbytes for tensor in (*model.parameters(), *model.buffers()))
    bound = size + 2 * largest * torch.float32.itemsize
    print(
        f"model {size / MIB:.0f} MiB, peak {peak / MIB:.0f} MiB, bound {bound / MIB:.0f} MiB, "
        f"{seconds:.1f} s"
    )
    return int(peak > bound)


if __name__ == "__main__":
    raise SystemExit(main())
