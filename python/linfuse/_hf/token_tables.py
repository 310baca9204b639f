"""Splitting an adapter's embedding or head into what it shares with the base's, and the rest."""

from __future__ import annotations

from dataclasses import dataclass, replace

import torch
from torch.nn.functional import pad

from linfuse._hf.fit.copies import differing_rows, is_untrained
from linfuse._hf.fit.ends import EndChange
from linfuse._peft.factors import LoraFactors
from linfuse._peft.folder import SavedModule
from linfuse._serving.dora import squared_row_norms
from linfuse._slices import SliceFactors
from linfuse.weight import Weight

# A table that differs in more of its rows takes a head slot, which is how large ones are bounded.
_MOST_OWN_ROWS = 1 / 8


@dataclass(frozen=True)
class SplitTable:
    """All but `rows` are for the base's tokens."""

    factors: LoraFactors | None = None
    # DoRA's, if they are not those of the base's weight.
    norms: torch.Tensor | None = None
    bias: torch.Tensor | None = None
    whole: SavedModule | None = None
    # "indices" in order, and the "weight" and any "bias" of those tokens, with their LoRA in them.
    rows: dict[str, torch.Tensor] | None = None


def split_table(
    change: EndChange, weight: Weight | torch.Tensor, base_bias: torch.Tensor | None
) -> SplitTable:
    size, hidden = weight.shape
    shared, table, bias = min(size, change.size), change.table, change.bias
    factors = change.factors and change.factors.written_out(
        change.size if change.factors.on_embedding else hidden
    )
    if bias is not None and base_bias is not None and is_untrained(bias, base_bias):
        bias = None
    differing: list[int] = []
    if table is not None and not change.is_saved:
        differing = differing_rows(table[:shared], _dense(weight)[:shared]).tolist()
    is_whole = change.is_saved or len(differing) > _MOST_OWN_ROWS * size
    if not (is_whole or differing or change.tokens or change.size != size):
        return SplitTable(factors, bias=bias)

    norms = None
    if factors is not None and factors.magnitude is not None:
        matrix = _dense(weight)[:shared].cpu() if table is None else table
        plain = SliceFactors(factors.a, factors.b, factors.scale)
        matrix = matrix.T if factors.on_embedding else matrix
        norms = squared_row_norms(matrix, [len(matrix)], [plain]).sqrt()
    known_bias = base_bias.cpu() if bias is None and base_bias is not None else bias
    trained = (
        dict(zip(tokens.indices, tokens.values, strict=True)) if (tokens := change.tokens) else {}
    )
    indices = sorted({*(() if is_whole else differing), *range(size, change.size), *trained})
    rows = {"indices": torch.tensor(indices, dtype=torch.long, device="cpu")}
    if indices:
        stored = [trained[i] if table is None or i in trained else table[i] for i in indices]
        values = torch.stack([row.float() for row in stored])
        own = _adapted(values, known_bias, rows["indices"], factors, norms)
        rows |= {"weight": own.weight} | ({} if own.bias is None else {"bias": own.bias})

    if is_whole and table is not None:
        whole = _adapted(table[:shared], known_bias, slice(shared), factors, norms)
        whole_bias = None if whole.bias is None else _resized(whole.bias, size)
        return SplitTable(whole=SavedModule(_resized(whole.weight, size), whole_bias), rows=rows)
    if factors is not None and not factors.on_embedding and norms is not None:
        norms = _resized(norms, size, 1.0)
    cut_bias = None if bias is None else _resized(bias, size)
    return SplitTable(factors and _for_tokens(factors, size), norms, cut_bias, rows=rows)


def _dense(weight: Weight | torch.Tensor) -> torch.Tensor:
    return weight.dequantize() if isinstance(weight, Weight) else weight.detach()


def _adapted(
    rows: torch.Tensor,
    bias: torch.Tensor | None,
    tokens: torch.Tensor | slice,
    factors: LoraFactors | None,
    norms: torch.Tensor | None,
) -> SavedModule:
    """`rows` are those of `tokens`. The other arguments are for the whole vocabulary."""
    bias = None if bias is None else bias[tokens]
    if factors is None:
        return SavedModule(rows, bias)
    a, b = factors.a.float(), factors.b.float()
    left, right = (a.T[tokens], b.T) if factors.on_embedding else (b[tokens], a)
    rows = torch.addmm(rows.float(), left, right, alpha=factors.scale)
    if factors.magnitude is not None and norms is not None:
        gain = factors.magnitude / norms
        rows *= gain if factors.on_embedding else gain[tokens, None]
    if factors.bias is not None:
        bias = factors.scale * factors.bias[tokens].float() + (0 if bias is None else bias)
    return SavedModule(rows, bias)


def _for_tokens(factors: LoraFactors, size: int) -> LoraFactors:
    if factors.on_embedding:
        return replace(factors, a=_resized(factors.a.T, size).T)
    magnitude, bias = (
        None if vector is None else _resized(vector, size)
        for vector in (factors.magnitude, factors.bias)
    )
    return replace(factors, b=_resized(factors.b, size), magnitude=magnitude, bias=bias)


def _resized(tensor: torch.Tensor, rows: int, fill: float = 0.0) -> torch.Tensor:
    if len(tensor) >= rows:
        return tensor[:rows]
    return pad(tensor, (0, 0) * (tensor.dim() - 1) + (0, rows - len(tensor)), value=fill)
