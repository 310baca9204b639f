"""The stream kernel's model, as `estimate` has it in src/cuda/stream/plan.cpp."""

import numpy as np

from cost_models.samples import Array, Columns, Model, Values, ceil_div, round_up

# From geometry.h and sizes.cpp.
_MAX_DEEP_TOKENS = 16
_DEEP_ROWS, _TALL_ROWS = 32, 48
_DEEP_ROW_BYTES, _WIDE_ROW_BYTES = 512, 128
_MAX_STAGES = 12
_HEADER_BYTES = 10 * 1024
_RESERVED_SHARED_BYTES = 1024
_TABLE_ROW_BYTES = 16


def _overlapped(*times: Array) -> Array:
    return np.asarray(sum(time**4 for time in times) ** 0.25)


def _single_block(s: Columns) -> tuple[Array, Array]:
    """The rows and stages that a tiling with two blocks on an SM had with one, as it is costed.

    Such a tiling is deep, unsplit and quantised, and has no adapters.
    """
    processors = s.card.processors
    rounds = ceil_div(ceil_div(s.n, _DEEP_ROWS), processors)
    rows = round_up(ceil_div(s.n, rounds * processors), 8)
    boxes = (round_up(rows, 8 + 8 * s.gated) + s.tokens * s.steps) * _DEEP_ROW_BYTES
    stage_bytes = round_up(boxes + (s.bits == 4) * _DEEP_ROWS * _TABLE_ROW_BYTES, 1024)

    def stages_in(shared_bytes: int) -> Array:
        return np.minimum((shared_bytes - _HEADER_BYTES) // stage_bytes, _MAX_STAGES)

    half = stages_in((s.card.shared_bytes - _RESERVED_SHARED_BYTES) // 2)
    is_short = (half > 1) & (rounds * ceil_div(s.weight_row_bytes, _DEEP_ROW_BYTES) <= 2 * half)
    return rows, np.where(is_short, half, stages_in(s.card.shared_bytes))


def _microseconds(s: Columns, c: Values) -> Array:
    blocks = s.card.processors
    wide, doubled = s.tile_tokens > _MAX_DEEP_TOKENS, s.workers > blocks
    rows, stages = np.where(doubled, _single_block(s), (s.tile_rows, s.stages))
    rounds = ceil_div(ceil_div(s.n, rows) * s.k_splits, blocks)
    row_bytes = np.where(wide, _WIDE_ROW_BYTES, _DEEP_ROW_BYTES)

    row_tiles = np.where(rows <= _DEEP_ROWS, _DEEP_ROWS, _TALL_ROWS) / 16
    deep_step = row_tiles * (c["kDeepStepUs"] + c["kMoreTokensStepUs"] * (s.tile_tokens / 8 - 1))
    stage = _overlapped(
        s.steps * np.where(wide, c["kWideStepUs"], deep_step),
        row_bytes * (rows + s.tokens * s.steps) / c["kL2BytesPerUs"],
        c["kRefillUs"] / stages,
    )
    split_stages = ceil_div(ceil_div(s.weight_row_bytes, row_bytes), s.k_splits)
    busiest = rounds * (split_stages * stage + c["kTileUs"])
    memory = s.n * s.weight_row_bytes / blocks / c["kMemoryBytesPerUs"]
    time = _overlapped(memory * np.where(wide, c["kWideMemoryFactor"], 1), busiest)
    time += wide * c["kWideStartUs"] + (s.k_splits > 1) * c["kSplitUs"]
    turns = ((s.steps > 1) & ~doubled) * (rounds - 1)
    time += turns * np.where(wide, c["kWideTurnUs"], c["kDeepTurnUs"])
    time += ((s.slices > 0) & ~wide & (rounds > 1)) * c["kDeepShrinkUs"]
    product_bytes = 4 * s.tokens * s.n * s.k_splits
    finish = c["kFinishUs"] + product_bytes / blocks / c["kProductBytesPerUs"]
    time += ((s.slices > 0) | (s.k_splits > 1)) * finish
    return time


MODEL = Model(
    name="stream",
    kernels=("cuda_decode_deep", "cuda_decode_wide"),
    source="src/cuda/stream/plan.cpp",
    expressions=(),
    fixed=(),
    call_us=_microseconds,
    planned_us=_microseconds,
)
