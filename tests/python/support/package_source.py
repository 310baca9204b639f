"""The package's modules as syntax trees, for the tests of what each may use."""

import ast
from importlib.util import resolve_name
from pathlib import Path

PACKAGE = Path(__file__).parents[3] / "python" / "linfuse"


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
