"""The cases that the options of `linfuse bench` ask for."""

import argparse
from collections.abc import Sequence
from dataclasses import replace

import torch

from linfuse._bench import live_comparison, peer_comparison, sweep
from linfuse._bench.cases import OPS, Case, Layer, grid_of_cases
from linfuse._cli.argument_types import DTYPES

_CPU_LAYER = Layer("4096x4096", 4096, (4096,))


def has_recorded_peers(args: argparse.Namespace, device: torch.device) -> bool:
    return device.type == "cuda" and not (args.sweep or args.shape or args.model)


def _all_cases(args: argparse.Namespace, device: torch.device) -> list[Case]:
    if has_recorded_peers(args, device):
        for option in "routing", "dtype":
            if getattr(args, option):
                raise ValueError(f"bench: --{option} needs --sweep, --shape or --model on a GPU")
        return peer_comparison.cases()
    layers: list[Layer] = list(args.shape)
    if args.model:
        from linfuse._bench.model_layers import layers_of  # Transformers takes seconds to import

        layers += layers_of(args.model)
    if args.sweep:
        return grid_of_cases(
            args.op or ["layer_w8a16"],
            layers or list(sweep.LAYERS.values()),
            args.tokens or sweep.TOKENS,
            args.routing or "shuffled",
        )
    return grid_of_cases(
        args.op or live_comparison.DEFAULT_OPS[device.type],
        layers or [_CPU_LAYER],
        args.tokens or live_comparison.TOKENS[device.type],
        args.routing,
    )


def choose_cases(args: argparse.Namespace, device: torch.device) -> list[Case]:
    cases = _all_cases(args, device)
    chosen = [
        case
        for case in cases
        if _passes(args.op, case.op.name)
        and _passes(args.band, case.band)
        and _passes(args.tokens, case.tokens)
        and _passes(args.layer, case.layer.name, *case.layer.name.rsplit(".", 1))
    ]
    if not chosen:
        ops = sorted({case.op.name for case in cases})
        names = sorted({case.layer.name for case in cases})
        counts = sorted({case.tokens for case in cases})
        raise ValueError(
            f"bench: no case passes the filters; on {device.type} the ops are {ops}, the layers "
            f"{names} and the token counts {counts}"
        )
    if args.dtype:
        chosen = _in_type(chosen, args)
    # An option may repeat a value, and --dtype makes dense_bf16 and dense_fp16 one op.
    return list(dict.fromkeys(chosen))


def _in_type(cases: Sequence[Case], args: argparse.Namespace) -> list[Case]:
    """Leaves out the fp32 ops among the defaults, and refuses those that were asked for."""
    if wide := [name for name in args.op or () if OPS[name].dtype == torch.float32]:
        raise ValueError(f"bench: --op has {wide[0]}, which is fp32; --dtype is for 16-bit ops")
    narrow = (case for case in cases if case.op.dtype != torch.float32)
    dtype = DTYPES[args.dtype]
    return [replace(case, op=case.op.in_type(dtype)) for case in narrow]


def _passes(wanted: Sequence[object] | None, *values: object) -> bool:
    return wanted is None or any(value in wanted for value in values)
