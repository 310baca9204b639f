"""What an adapter does to the embeddings and the head, which have a row for each token."""

from __future__ import annotations

from dataclasses import dataclass, replace

import torch

from linfuse._hf.fit.names import misfit
from linfuse._hf.fit.outline import Outline
from linfuse._peft.factors import LoraFactors
from linfuse._peft.fields import MERGE_REMEDY
from linfuse._peft.folder import Adapter, ModuleTensors, TokenValues
from linfuse._peft.values import checked_floats, checked_vector

_SAVE_THEM = "save it with save_embedding_layers=True"


@dataclass(frozen=True)
class EndChange:
    """Each tensor has a row, or a column, for each of `size` tokens."""

    size: int
    factors: LoraFactors | None
    # Unless `is_saved`, most of its rows are likely to be the base's.
    table: torch.Tensor | None
    is_saved: bool
    bias: torch.Tensor | None
    tokens: TokenValues | None


def fit_ends(adapter: Adapter, outline: Outline) -> dict[str, EndChange]:
    """For those that it changes."""
    changes = {name: _change_of(name, adapter, outline) for name in outline.ends}
    # Resizing cuts them all, though the file may show it of only one.
    cut = [c.size for name, c in changes.items() if c.size < base_size(outline, name)]
    for name, change in changes.items():
        if cut and change.table is None and change.factors is None:
            changes[name] = replace(change, size=min(cut))
    _check_other_tables(outline, changes)
    if outline.head:
        _check_head(adapter, outline, outline.head, changes)
    return {
        name: change
        for name, change in changes.items()
        if change.size != base_size(outline, name)
        or any(x is not None for x in (change.factors, change.table, change.bias, change.tokens))
    }


def base_size(outline: Outline, name: str) -> int:
    return int(outline.modules[name].weight.shape[0])


def _change_of(name: str, adapter: Adapter, outline: Outline) -> EndChange:
    stored, factors = adapter.tensors.get(name, ModuleTensors()), adapter.factors.get(name)
    size, hidden = outline.modules[name].weight.shape
    if others := stored.parts.keys() - {"weight", "bias"}:
        raise misfit(adapter, f"{name} has no tensor named {min(others)}")
    table, tokens = stored.parts.get("weight"), stored.tokens
    tied = [adapter.tensors[each] for each in _tied(outline, name) if each in adapter.tensors]
    if table is None:
        # Loading a tied weight under one of its names changes it under all.
        shared = (each.original if each.is_saved else each.parts.get("weight") for each in tied)
        table = next((each for each in shared if each is not None), None)
    # PEFT trains the input embedding's tokens in every module that is tied to it.
    is_tied = outline.embeddings and outline.embeddings[0] in _tied(outline, name)
    if tokens is None and is_tied and not stored.is_saved:
        tokens = adapter.tensors.get(outline.embeddings[0], ModuleTensors()).tokens

    for matrix in table, tokens.values if tokens else None:
        if matrix is not None and checked_floats(f"{name}.weight", matrix, 2).shape[1] != hidden:
            raise misfit(
                adapter,
                f"{name}.weight is {list(matrix.shape)}, but the model's is {[size, hidden]}",
            )
    own_size = _own_size(name, size, table, factors, tokens)
    if factors is not None:
        if factors.on_embedding != (name != outline.head):
            raise ValueError(f"{name} has the factors of another kind of module")
        shape = (own_size, hidden) if factors.on_embedding else (hidden, own_size)
        if not factors.fits(*shape):
            raise misfit(
                adapter,
                f"{name} maps {shape[0]} features to {shape[1]}, but its adapter maps "
                f"{factors.inputs} to {len(factors.b)}",
            )

    bias, has_bias = stored.parts.get("bias"), outline.tensor(name, "bias") is not None
    needs_bias = has_bias and (stored.is_saved or own_size > size)
    if (bias is not None and not has_bias) or (bias is None and needs_bias):
        where = "the model" if has_bias else "the adapter"
        raise misfit(adapter, f"{name} has a bias only in {where}")
    if bias is not None:
        bias = checked_vector(f"{name}.bias", bias, own_size)
    return EndChange(own_size, factors, table, stored.is_saved, bias, tokens)


def _own_size(
    name: str,
    size: int,
    table: torch.Tensor | None,
    factors: LoraFactors | None,
    tokens: TokenValues | None,
) -> int:
    trained = set(tokens.indices if tokens else ())
    needed = max(trained, default=-1) + 1
    if table is not None:
        if needed > len(table):
            raise ValueError(f"{name} has {len(table)} tokens, but token {needed - 1} is trained")
        return len(table)
    own = max(size, needed)
    if factors is not None:
        own = max(needed, factors.inputs if factors.on_embedding else len(factors.b))
    if sum(index >= size for index in trained) < own - size:
        raise ValueError(
            f"{name} has {size} tokens in the model and {own} in the adapter, whose file lacks the "
            f"added rows; {_SAVE_THEM}"
        )
    return own


def _tied(outline: Outline, name: str) -> list[str]:
    def table(end: str) -> object:
        was_tied = end == outline.head and getattr(outline.model, "head_was_tied", False)
        return outline.modules[next(iter(outline.embeddings), end) if was_tied else end].weight

    return [each for each in outline.ends if each != name and table(each) is table(name)]


def _check_other_tables(outline: Outline, changes: dict[str, EndChange]) -> None:
    """An added token would be looked up beyond such a table, which on a GPU ends the process."""
    grown = {
        size for end in outline.embeddings if (size := base_size(outline, end)) < changes[end].size
    }
    for name, module in outline.modules.items() if grown else ():
        is_table = isinstance(module, torch.nn.Embedding) and "embed_tokens" in name
        if is_table and name not in outline.ends and module.num_embeddings in grown:
            raise ValueError(
                f"it adds tokens, but {outline.kind} looks them up in {name} too, which an adapter "
                f"can't extend; {MERGE_REMEDY}"
            )


def _check_head(
    adapter: Adapter, outline: Outline, head: str, changes: dict[str, EndChange]
) -> None:
    size, own = base_size(outline, head), changes[head]
    if own.size > size and all(changes[name].size < own.size for name in outline.embeddings):
        raise ValueError(
            f"{head} has {size} tokens in the model and {own.size} in the adapter, whose file "
            f"lacks the embeddings of the added ones; {_SAVE_THEM}"
        )
    # PEFT ties an adapter only to an embedding of this name, and then saves both halves.
    for name in _tied(outline, head):
        is_changed = changes[name].factors is not None or changes[name].is_saved
        is_alone = own.factors is None and not own.is_saved and adapter.config.task != "SEQ_CLS"
        if adapter.config.ties_head and name.endswith("embed_tokens") and is_changed and is_alone:
            raise ValueError(
                f"ensure_weight_tying is set, but the file has tensors for {name} and none for "
                f"{head}; load it in PEFT and save it again"
            )
