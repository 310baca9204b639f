"""Pins what programs may rely on. To accept an addition, run this file: it rewrites the lists."""

import argparse
import enum
import importlib
import inspect
import pkgutil
import re
from pathlib import Path

import pytest

import linfuse
from linfuse import _cli as cli
from linfuse._hf.adapted_model import AdaptedModel

ROOT = Path(__file__).parents[2]
PINNED = ROOT / "tests" / "surface"
MADE_BY_THE_LIBRARY = linfuse.Weight, linfuse.graph.Value


def signature(function):
    parameters = inspect.signature(function).parameters.values()
    bare = inspect.Signature([p.replace(annotation=p.empty) for p in parameters])
    return re.sub(r" at 0x\w+", "", str(bare))


def describe_class(name, value):
    if issubclass(value, enum.Enum):
        yield from (f"{name}.{member}" for member in value.__members__)
        return
    ours = [base for base in reversed(value.__mro__) if base.__module__.startswith("linfuse")]
    members = {key: None for base in ours for key in inspect.get_annotations(base)}
    members |= {key: member for base in ours for key, member in vars(base).items()}
    yield name
    for key, member in sorted(members.items()):
        if key.startswith("_") and key not in ("__init__", "__call__"):
            continue
        if key == "__init__" and value in MADE_BY_THE_LIBRARY:
            continue
        called = inspect.isfunction(member) or isinstance(member, classmethod | staticmethod)
        yield f"{name}.{key}{signature(getattr(value, key)) if called else ''}"


def python_surface():
    compat = importlib.import_module("linfuse.compat")
    names = ["linfuse", "linfuse.distributed", "linfuse.graph", "linfuse.nn"]
    names += [module.name for module in pkgutil.iter_modules(compat.__path__, "linfuse.compat.")]
    names += ["linfuse.integrations.tvm"]
    for module in map(importlib.import_module, names):
        for key in sorted(module.__all__):
            name, value = f"{module.__name__}.{key}", getattr(module, key)
            if inspect.isclass(value):
                yield from describe_class(name, value)
            else:
                yield name + (signature(value) if inspect.isfunction(value) else "")
    yield from describe_class("linfuse.load_model()", AdaptedModel)


def c_surface():
    """Each declaration on a line. A field's place in its struct is part of it."""
    text = (ROOT / "include/linfuse/c_api.h").read_text()
    text = re.sub(r"/\*.*?\*/|#ifdef.*?#endif|#[^\n]*|LINFUSE_API", " ", text, flags=re.DOTALL)
    for declaration in re.findall(r"(?:[^;{]|\{.*?\})+;", text, flags=re.DOTALL):
        yield " ".join(declaration.split())


def command_surface(parser=None):
    parser = parser or cli._parser()
    for action in parser._actions:
        if isinstance(action, argparse._SubParsersAction):
            for command in action.choices.values():
                yield from command_surface(command)
            continue
        words = [parser.prog, *(action.option_strings or [action.dest.upper()])]
        words += [] if action.nargs is None else [f"nargs={action.nargs}"]
        words += ["{" + ",".join(map(str, action.choices)) + "}"] if action.choices else []
        if action.default not in (None, False, [], argparse.SUPPRESS):
            words.append(f"default={action.default}")
        yield " ".join([*words, *["required"] * action.required])


SURFACES = {"python.txt": python_surface, "c.txt": c_surface, "command.txt": command_surface}


@pytest.mark.parametrize("name", SURFACES)
def test_the_public_surface_is_the_pinned_one(name):
    assert list(SURFACES[name]()) == (PINNED / name).read_text().splitlines()


def test_the_version_is_the_packages():
    assert f'version = "{linfuse.__version__}"' in (ROOT / "pyproject.toml").read_text()


if __name__ == "__main__":
    for file, lines in SURFACES.items():
        (PINNED / file).write_text("".join(f"{line}\n" for line in lines()))
