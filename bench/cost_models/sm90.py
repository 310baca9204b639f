"""The wgmma kernel's model, as src/cuda/sm90/cost.cpp has it."""

import numpy as np

from cost_models.samples import Array, Columns, Model, Values, ceil_div, round_up
from linfuse._bench.operands import POOL_SLOTS

_EXPRESSIONS = (
    "blend({latency} + geometry.panels * ((four_bits ? {latency_4bit} : {latency_panel})"
    " + {latency_token} * tokens + 3 * converting)",
    "products * ((four_bits ? {issue_4bit} : {issue_panel}) + {issue_token} * tokens + adding",
    "(schedule.token_tiles > 1 ? {shared_weights} : 1);",
    "return {join} + {join_split} * geometry.k_splits + {join_area} * area_of(geometry);",
    "(geometry.multicast ? {output_multicast} : {output}) + {output_area} * area_of(geometry);",
    "return {expand} + steps * ({expand_step} + {expand_area} * area_of(geometry));",
    "ceil_div(segments, blocks) * ({shrink} + steps * ({shrink_step} + {shrink_row} * rows));",
    "return {before} * (kRoutingUs + shrink) - ",
    "shrink * (1 + {starved_area} * area_of(schedule.geometry));",
    "tile_us + {beside} + {beside_shrink} * shrink) - tile_us;",
    "rounds = {whole_rounds} * std::ceil(load) + {part_rounds} * std::max(load, 1.0);",
)

# From params.h and lora/segmented/shrunk.h.
_WARPGROUP_ROWS = 64
_PANEL_BYTES = 128
_WINDOW_TOKENS = 256
_MAX_COMPACT_TOKENS = 512


def _blend(*limits: Array) -> Array:
    return np.asarray(sum(limit**6 for limit in limits) ** (1 / 6))


def _area(s: Columns) -> Array:
    return s.tile_rows / _WARPGROUP_ROWS * s.tile_tokens / 256


def _block_tiles(s: Columns) -> Array:
    row_tiles = round_up(ceil_div(s.n, s.tile_rows), 1.0 + s.multicast)
    return ceil_div(s.tokens, s.tile_tokens) * row_tiles * s.k_splits


def _mainloops_us(s: Columns, c: Values, rounds: Array) -> Array:
    tokens, four_bits = s.tile_tokens, s.bits == 4
    panels = 1.0 + ((s.steps > 1) & (tokens <= np.where(four_bits, 96, 80)))
    products = panels * s.tile_rows / _WARPGROUP_ROWS
    weight_bytes = s.tile_rows * panels * _PANEL_BYTES / s.steps
    input_bytes = panels * tokens * _PANEL_BYTES
    latency = np.where(four_bits, c["latency_4bit"], c["latency_panel"])
    issue = np.where(four_bits, c["issue_4bit"], c["issue_panel"])
    cycles = _blend(
        c["latency"] + panels * (latency + c["latency_token"] * tokens),
        products * (issue + c["issue_token"] * tokens),
        products * 2 * tokens,
        (weight_bytes + input_bytes) / c["kBlockBytesPerCycle"],
    )
    stage = _blend(cycles / c["kCyclesPerUs"], c["kRefillUs"] / s.stages)
    split_stages = ceil_div(ceil_div(2 * s.k, panels * _PANEL_BYTES), s.k_splits)
    memory_bytes = s.n * s.weight_row_bytes * np.where(s.tokens > tokens, c["shared_weights"], 1)
    l2_bytes = _block_tiles(s) * split_stages * (weight_bytes + input_bytes / (1 + s.multicast))
    return _blend(
        rounds * split_stages * stage,
        memory_bytes / c["kMemoryBytesPerUs"],
        l2_bytes / c["kL2BytesPerUs"],
    )


def _output_us(s: Columns, c: Values) -> Array:
    joined = c["join"] + c["join_split"] * s.k_splits + c["join_area"] * _area(s)
    whole = np.where(s.multicast, c["output_multicast"], c["output"]) + c["output_area"] * _area(s)
    return np.where(s.k_splits > 1, joined, whole)


def _shrink_us(s: Columns, c: Values, adapters: Array) -> Array:
    card, places = s.card.processors, [s.shrink == "beside", s.shrink == "apart"]
    spare = card - s.workers - (s.k_splits > 2) * (card // 16)
    processors = np.select(places, [card * 7 // 8, spare // 2 * 2], card)
    compact = np.select(places, [True, False], s.tokens <= _MAX_COMPACT_TOKENS)
    cluster = np.select([places[0], compact], [4, 8], 2)
    windows = ceil_div(s.tokens, _WINDOW_TOKENS)
    window_tokens = round_up(ceil_div(s.tokens, windows), 16)
    blocks = np.maximum(processors // windows, 2)
    segments = np.maximum(adapters, ceil_div(window_tokens, np.where(compact, 16.0, 32.0)))
    team = np.minimum(2 ** np.floor(np.log2(np.maximum(blocks // segments, 1))), cluster)
    slices = np.where(segments * s.slices * team <= blocks, 1, s.slices)
    rows = 16 * slices + s.tokens / windows / segments
    item: Array = c["shrink"] + s.k / 256 / team * (c["shrink_step"] + c["shrink_row"] * rows)
    return ceil_div(segments, blocks) * item


def _delay_us(s: Columns, c: Values, tile: Array, adapters: Array) -> Array:
    shrink, routing = _shrink_us(s, c, adapters), c["kRoutingUs"]
    starved = shrink * (1 + c["starved_area"] * _area(s))
    beside = _blend(routing + starved, tile + c["beside"] + c["beside_shrink"] * shrink) - tile
    apart = _blend(routing + shrink, tile) - tile
    before = c["before"] * (routing + shrink)
    return np.select([s.shrink == "beside", s.shrink == "apart"], [beside, apart], before)


def _microseconds(s: Columns, c: Values, adapters: Array) -> Array:
    load = _block_tiles(s) / s.card.processors
    rounds = c["whole_rounds"] * np.ceil(load) + c["part_rounds"] * np.maximum(load, 1)
    mainloops = _mainloops_us(s, c, rounds)
    steps = adapters * (1 + s.gated) / s.k_splits
    expand = c["expand"] + steps * (c["expand_step"] + c["expand_area"] * _area(s))
    added = rounds * expand + _delay_us(s, c, mainloops / rounds, adapters)
    time: Array = mainloops + rounds * _output_us(s, c) + (s.slices > 0) * added
    return time


def _planned_us(s: Columns, c: Values) -> Array:
    most = np.minimum(POOL_SLOTS, s.tokens)
    usual = _microseconds(s, c, np.minimum(8, most))
    crowded = _microseconds(s, c, np.minimum(np.where(s.tokens > _WINDOW_TOKENS, 16, 32), most))
    return (2 * usual + crowded) / 3


MODEL = Model(
    name="sm90",
    kernels=("cuda_wgmma",),
    source="src/cuda/sm90/cost.cpp",
    expressions=_EXPRESSIONS,
    # The clock only scales the counts of cycles, and the rounds' two shares must add up to 1.
    fixed=("kCyclesPerUs", "whole_rounds", "part_rounds"),
    call_us=lambda s, c: _microseconds(s, c, s.adapters),
    planned_us=_planned_us,
)
