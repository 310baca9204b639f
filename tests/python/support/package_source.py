"""The package's modules as syntax trees, for the tests of what each may use."""

import ast
import re
from importlib.util import resolve_name
from pathlib import Path

PACKAGE = Path(__file__).parents[3] / "python" / "linfuse"
PRIVATE = re.compile(r"_[A-Za-z]\w*")


def sources():
    """Each module's text, by its dotted name. That of a package ends in `__init__`."""
    return {
        ".".join(path.relative_to(PACKAGE.parent).with_suffix("").parts): path.read_text()
        for path in sorted(PACKAGE.rglob("*.py"))
    }


def imported_names(module, text):
    """In full, wherever they stand: within functions too, and in calls of `import_module`."""
    for node in ast.walk(ast.parse(text)):
        match node:
            case ast.Import(names=names):
                yield from (each.name for each in names)
            case ast.ImportFrom(module=origin, names=names, level=level):
                origin = resolve_name("." * level + (origin or ""), module.rpartition(".")[0])
                yield from (f"{origin}.{each.name}" for each in names)
            case ast.Call(
                func=ast.Name(id="import_module") | ast.Attribute(attr="import_module"),
                args=[ast.Constant(value=name), *_],
            ):
                yield name


def defined_names(text):
    for node in ast.walk(ast.parse(text)):
        match node:
            case ast.FunctionDef(name=name) | ast.Name(id=name, ctx=ast.Store()):
                yield name
            case ast.Attribute(attr=name, ctx=ast.Store()):
                yield name


def used_names(text):
    """The private attributes of anything but `self` that it reads or writes."""
    for node in ast.walk(ast.parse(text)):
        match node:
            case ast.Attribute(value=ast.Name(id="self")):
                pass
            case ast.Attribute(attr=name) if PRIVATE.fullmatch(name):
                yield name
            case ast.Call(func=ast.Name(id=function), args=args) if "attr" in function:
                names = (each.value for each in args if isinstance(each, ast.Constant))
                yield from (name for name in names if PRIVATE.fullmatch(str(name)))
