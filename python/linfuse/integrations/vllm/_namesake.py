"""Subclasses with the name of their base, by which vLLM loads experts and their adapters."""

import functools


@functools.cache
def namesake(front: type, stock: type) -> type:
    name = f"Linfuse{stock.__name__}"  # the compile cache pickles a class by this one
    kind = type(stock.__name__, (front, stock), {"__module__": __name__, "__qualname__": name})
    globals()[name] = kind
    return kind
