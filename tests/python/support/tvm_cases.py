"""The shapes that TVM's cuBLAS offload is tested on. "a" and "b" are symbolic axes."""

SYMBOLS = {"a": 10, "b": 13}

# x, y as it is multiplied, whether y is stored transposed, bias, activation
FLOATING = [
    ((8, 8), (8, 8), False, False, None),
    (("a", 6), (6, 16), False, True, None),
    ((4, 16), (16, 128), True, True, "relu"),
    ((35, 8), (8, 8), True, True, "gelu"),
    ((6, 32, 8), (6, 8, 10), False, True, None),
    ((6, 32, 8), (6, 8, 10), True, False, None),
    (("a", 32, 8), ("a", 8, 10), True, True, "gelu"),
    ((5, 3, 32, 8), (5, 3, 8, 10), True, True, "relu"),
    (("a", 3, 32, 8), ("a", 3, 8, 10), True, True, "relu"),
    (("a", "b", 32, 8), ("a", "b", 8, 10), True, True, "relu"),
    ((5, 3, 32, 8), (8, 10), False, False, None),
]

INT8 = [
    ((8, 8), (8, 8), False),
    (("a", 8), (8, 16), False),
    ((4, 16), (16, 128), True),
    ((35, 16), (16, 128), False),
    ((6, 32, 8), (6, 8, 12), False),
    ((6, 32, 8), (6, 8, 10), True),
    (("a", 32, 8), ("a", 8, 10), True),
    ((5, 3, 32, 8), (5, 3, 8, 12), False),
    ((5, 3, 32, 8), (8, 12), False),
]

# x and y as it is stored, for fp8 and bfloat16
NARROW = [((10, 32), (64, 32)), ((32, 16), (32, 16)), ((2, 10, 32), (2, 64, 32))]


def bound(shape):
    return tuple(SYMBOLS.get(size, size) for size in shape)


def stored(shape, transposed):
    return (*shape[:-2], shape[-1], shape[-2]) if transposed else shape
