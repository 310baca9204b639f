"""Quantising a dense checkpoint into one that Transformers opens too, a layer at a time."""

from __future__ import annotations

import math
import os
import shutil
from collections import defaultdict
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path

import torch
from tqdm import tqdm

from linfuse._checkpoint.output_folder import check_holds_none, check_output, staged_folder
from linfuse._checkpoint.shard_writer import ShardWriter, write_json
from linfuse._checkpoint.source import CONFIG_FILE
from linfuse._checkpoint.stored_layers import PackScheme
from linfuse._checkpoint.tensor_files import StoredTensor
from linfuse._checkpoint.written_layers import check_writable, gpt_oss_tensors, tensors_of
from linfuse._files.messages import naming_checkpoint, prefixing
from linfuse._hf.checkpoint.reader import GENERATION_FILE, Checkpoint
from linfuse._hf.checkpoint.write_plan import WritePlan, plan_writing
from linfuse._hf.fit.base_names import own_name
from linfuse._native import FLOAT_DTYPES

_VOCABULARY_FILES = (
    *("tokenizer.json", "tokenizer.model", "spiece.model", "sentencepiece.bpe.model"),
    *(
        "tekken.json",
        "vocab.json",
        "vocab.txt",
        "sentencepiece.model",
        "spm.model",
        "prophetnet.tokenizer",
    ),
)
_COPIED_FILES = (
    *_VOCABULARY_FILES,
    *("tokenizer_config.json", "special_tokens_map.json", "added_tokens.json", "merges.txt"),
    *("chat_template.jinja", "chat_template.json", "additional_chat_templates/*.jinja"),
    *(GENERATION_FILE, "preprocessor_config.json", "processor_config.json"),
    *("video_preprocessor_config.json", "audio_tokenizer_config.json"),
    *("emoji.json", "word_shape.json", "word_pronunciation.json", "bpe.codes"),
    *("LICENSE*", "NOTICE*", "USE_POLICY*"),
)


@dataclass(frozen=True)
class RoundingError:
    """The Frobenius norms of what rounding changed, and of the weights."""

    difference: float
    original: float

    @property
    def relative(self) -> float:
        return self.difference / self.original if self.original else 0.0


@dataclass(frozen=True)
class Report:
    bytes_before: int
    bytes_after: int
    layers: dict[str, RoundingError]
    has_tokenizer: bool
    has_dense_experts: bool

    @property
    def error(self) -> RoundingError:
        return _total(self.layers.values())


def write_quantized(
    model: str, scheme: PackScheme, output: str | os.PathLike[str], *, overwrite: bool = False
) -> Report:
    """Writes `model` with the layers that `plan_writing` chooses packed by `scheme`."""
    output = Path(output).expanduser().resolve()
    check_writable(scheme)
    scheme.check()
    check_output(output, Path(model).expanduser().resolve(), overwrite)
    with naming_checkpoint("quantize", model), Checkpoint(model) as checkpoint:
        plan = plan_writing(checkpoint, scheme)
        copied = checkpoint.source.find_all(_COPIED_FILES)
        check_holds_none(output, checkpoint.source.found)
        with staged_folder(output, overwrite) as folder:
            for path in copied:
                copy = folder / path.relative_to(checkpoint.source.folder)
                copy.parent.mkdir(parents=True, exist_ok=True)
                shutil.copyfile(path, copy)
            fields = dict(checkpoint.source.fields)
            fields.pop("transformers_weights", None)
            # By this, adapters of the original know their base. Its path is nobody's business.
            fields["_name_or_path"] = own_name(checkpoint.names[1])
            fields["quantization_config"] = plan.config
            write_json(folder / CONFIG_FILE, fields)
            shards = ShardWriter(folder)
            errors = _write_tensors(checkpoint, plan, scheme, shards)
            checkpoint.source.check_unchanged()
    has_tokenizer = any(path.name in _VOCABULARY_FILES for path in copied)
    return Report(
        _stored_bytes(checkpoint), shards.nbytes, errors, has_tokenizer, plan.has_dense_experts
    )


def _stored_bytes(checkpoint: Checkpoint) -> int:
    return sum(tensor.nbytes for tensor in checkpoint.tensors.values())


def _write_tensors(
    checkpoint: Checkpoint, plan: WritePlan, scheme: PackScheme, shards: ShardWriter
) -> dict[str, RoundingError]:
    total = _stored_bytes(checkpoint)
    errors: defaultdict[str, list[RoundingError]] = defaultdict(list)
    with tqdm(
        total=total, desc="Quantising", unit="B", unit_scale=True, leave=False, disable=None
    ) as progress:
        for key, tensor in checkpoint.tensors.items():
            keys = plan.siblings.get(key, [key])
            if key not in plan.names:
                shards.add(key, _read_checked(tensor))
            elif key == keys[0]:
                stored = [checkpoint.tensors[each] for each in keys]
                parts, own_errors = _quantize(stored, scheme, checkpoint.dtype)
                for name, part in parts.items():
                    shards.add(name, part)
                for each, error in zip(keys, own_errors, strict=True):
                    errors[plan.names[each]].append(error)
            progress.update(tensor.nbytes)
    shards.finish()
    return {name: _total(own) for name, own in errors.items()}


def _total(errors: Collection[RoundingError]) -> RoundingError:
    return RoundingError(
        math.hypot(*(each.difference for each in errors)),
        math.hypot(*(each.original for each in errors)),
    )


def _read_checked(stored: StoredTensor) -> torch.Tensor:
    tensor = stored.read()
    if tensor.dtype in FLOAT_DTYPES and tensor.numel():
        extremes = torch.stack(torch.aminmax(tensor))
        # A stored mask may hold infinities.
        if extremes.isnan().any() or (stored.name.endswith(".weight") and extremes.isinf().any()):
            raise ValueError(f"{stored.name} has non-finite values")
    return tensor


def _quantize(
    stored: list[StoredTensor], scheme: PackScheme, dtype: torch.dtype
) -> tuple[dict[str, torch.Tensor], list[RoundingError]]:
    """Matrices that are packed as one, or else one parameter of GPT-OSS's experts, [E, K, N]."""
    matrix = torch.cat([each.read().to(dtype) for each in stored])
    matrix = matrix.mT if matrix.dim() == 3 else matrix
    with prefixing(stored[0].name):
        weight = scheme.pack(matrix)
    widths = [each.shape[0] for each in stored]
    changes = weight.dequantize(torch.float32).sub_(matrix).split_with_sizes(widths)
    errors = [
        RoundingError(_norm(change), _norm(rows))
        for change, rows in zip(changes, matrix.split_with_sizes(widths), strict=True)
    ]
    if matrix.dim() == 3:
        return {stored[0].name + end: t for end, t in gpt_oss_tensors(weight).items()}, errors
    layers = zip(stored, tensors_of(weight, scheme, widths), strict=True)
    return {
        each.name.removesuffix("weight") + suffix: part
        for each, parts in layers
        for suffix, part in parts.items()
    }, errors


def _norm(matrix: torch.Tensor) -> float:
    # By rows, because one fp32 sum of millions of squares loses the later ones.
    return float(torch.linalg.vector_norm(matrix, dim=-1, dtype=torch.float32).double().norm())
