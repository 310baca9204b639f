"""Checks the linfuse that a wheel installed. scripts/check-install runs it in a new environment."""

import sys
from pathlib import Path

import torch

import linfuse

package = Path(linfuse.__file__).parent
assert package.is_relative_to(sys.prefix), f"{package} is not the installed package"
assert (package / "py.typed").exists()
assert "transformers" not in sys.modules

mapped = {line.split()[-1] for line in Path("/proc/self/maps").read_text().splitlines()}
borrowed = [path for path in mapped if "libhwy" in path and Path(path).parent != package]
assert not borrowed, f"the wheel needs the system's {borrowed}"

x, w = torch.randint(-3, 4, (2, 5, 64)).float()
assert torch.equal(linfuse.linear(x, w), x @ w.T)
assert "linfuse" in torch.compiler.list_backends()
print("install: the wheel works")
