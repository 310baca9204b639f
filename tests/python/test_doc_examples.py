"""Runs the Python examples of the README and the docs, and checks the shapes that they state."""

import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from tiny_models import random_tokens, save_adapter

import linfuse

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
STATED_SHAPE = re.compile(r"^(\w+) = .*  # (?:\w+ )?\[([\d, ]+)\].*$", re.MULTILINE)
TORCHRUN = re.compile(r"# torchrun (.*) (\S+\.py)\n")


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)


def with_shape_checks(code):
    return STATED_SHAPE.sub(r"\g<0>\nassert list(\1.shape) == [\2], \1.shape", code)


def layer_names(_request):
    codes, scales, zeros = linfuse.pack(torch.randn(8, 256), "int4", group_size=128).unpack()
    return {
        **{"linfuse": linfuse, "weight": torch.randn(8, 256), "k": 256, "widths": 8, "slot": 0},
        **{"codes": codes, "scales": scales, "zeros": zeros, "bias": torch.randn(8)},
        **{"a": torch.randn(4, 256), "b": torch.randn(8, 4)},
        **{"x": torch.randn(2, 256), "ids": torch.tensor([-1, -1])},
    }


def classifier_names(request):
    llama = request.getfixturevalue("llama")
    for name, labels in ("sentiment", 3), ("topic", 5):
        save_adapter(llama.folder, Path("path/to", name), labels, target_modules="all-linear")
    return {"model": llama.load(), "batch": {"input_ids": random_tokens()[:2]}}


# What a page's examples leave to the reader.
GIVEN = {"layer.md": layer_names, "adapters.md": classifier_names}


def test_a_wrong_shape_is_noticed():
    with pytest.raises(AssertionError):
        exec(with_shape_checks("y = torch.ones(2, 3)  # fp32 [3, 2] here"), {"torch": torch})


@pytest.mark.parametrize("page", [p for p in PAGES if blocks(p, "python")], ids=lambda p: p.name)
def test_the_examples_of_a_page_run(page, request, command, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    Path("examples").symlink_to(ROOT / "examples")
    if "HuggingFaceTB" in "".join(blocks(page, "python")):
        request.getfixturevalue("whole")
    for line in "".join(blocks(page, "sh")).replace("\\\n", "").splitlines():
        if line.startswith(("linfuse quantize", "linfuse generate")):
            status, _, errors = command(*shlex.split(line, comments=True)[1:])
            assert status == 0, errors

    names = GIVEN[page.name](request) if page.name in GIVEN else {}
    for code in map(with_shape_checks, blocks(page, "python")):
        if launch := TORCHRUN.match(code):
            options, script = launch.groups()
            Path(script).write_text(code)
            torchrun = sys.executable, "-m", "torch.distributed.run", "--local-addr=127.0.0.1"
            subprocess.run(
                [*torchrun, "--standalone", *options.split(), script], check=True, timeout=600
            )
        else:
            exec(compile(code, page.name, "exec"), names)
