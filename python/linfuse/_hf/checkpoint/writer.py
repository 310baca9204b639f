"""Quantising a dense checkpoint into a compressed-tensors one, a layer at a time."""

from __future__ import annotations

import math
import os
import shutil
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from tqdm import tqdm

from linfuse._checkpoint.bit_fields import pack_words
from linfuse._checkpoint.output_folder import check_holds_none, check_output, staged_folder
from linfuse._checkpoint.settings import GROUP_STEP
from linfuse._checkpoint.shard_writer import ShardWriter, write_json
from linfuse._checkpoint.source import CONFIG_FILE
from linfuse._checkpoint.stored_layers import DenseLayer, PackScheme
from linfuse._checkpoint.tensor_files import StoredTensor
from linfuse._files.messages import naming_checkpoint
from linfuse._formats import FORMATS
from linfuse._hf.checkpoint.reader import GENERATION_FILE, Checkpoint
from linfuse._hf.checkpoint.transformers_fit import Opener, openers
from linfuse._hf.families import needs_weight_attribute
from linfuse._hf.fit.base_names import own_name
from linfuse._hf.linear_layers import task_layers
from linfuse._native import FLOAT_DTYPES

# What compressed-tensors calls the codes of each format that this can write. Bits and a type don't
# say what a code means, so a format that is not listed is refused.
_CODE_TYPES = {"int8": "int", "int4": "int", "fp8": "float"}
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

    @property
    def error(self) -> RoundingError:
        return RoundingError(
            math.hypot(*(layer.difference for layer in self.layers.values())),
            math.hypot(*(layer.original for layer in self.layers.values())),
        )


def write_quantized(
    model: str, scheme: PackScheme, output: str | os.PathLike[str], *, overwrite: bool = False
) -> Report:
    """Writes what `load_model` would make of `model` with these options of `pack`."""
    output = Path(output).expanduser().resolve()
    if scheme.format not in _CODE_TYPES:
        raise ValueError(
            f"quantize: {scheme.format} can't be written as compressed-tensors, expected one of "
            f"{', '.join(_CODE_TYPES)}; quantise while loading, with load_model's "
            f"weights={scheme.format!r}"
        )
    scheme.check()
    check_output(output, Path(model).expanduser().resolve(), overwrite)
    with naming_checkpoint("quantize", model), Checkpoint(model) as checkpoint:
        classes = openers(checkpoint)
        layers = _layers_to_quantize(checkpoint, classes, scheme)
        _check_transformers_opens(classes, layers, scheme)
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
            dense = _left_dense(checkpoint, classes, layers)
            fields["quantization_config"] = _config(scheme, dense)
            write_json(folder / CONFIG_FILE, fields)
            shards = ShardWriter(folder)
            errors = _write_tensors(checkpoint, layers, scheme, shards)
            checkpoint.source.check_unchanged()
    has_tokenizer = any(path.name in _VOCABULARY_FILES for path in copied)
    return Report(_stored_bytes(checkpoint), shards.nbytes, errors, has_tokenizer)


def _stored_bytes(checkpoint: Checkpoint) -> int:
    return sum(tensor.nbytes for tensor in checkpoint.tensors.values())


def _layers_to_quantize(
    checkpoint: Checkpoint, classes: list[Opener], scheme: PackScheme
) -> dict[str, StoredTensor]:
    """Their weights, by their names in the model."""
    if checkpoint.method is not None:
        raise ValueError("it is already quantised; start from the original model")
    heads = task_layers(checkpoint.skeleton, checkpoint.layers)
    layers = {
        name: layer.weight
        for name, layer in checkpoint.layers.items()
        if isinstance(layer, DenseLayer)
        and isinstance(checkpoint.skeleton.get_submodule(name), torch.nn.Linear)
        and name not in heads
        and not _needs_weight_attribute(checkpoint.skeleton, name)
        # A tower that one of its classes leaves out stays as it is.
        and not any(each.lacks(layer.weight.name) for each in classes)
    }
    # Towers have odd widths, and are too small to give up the language model's groups for.
    odd = {w.name for w in layers.values() if w.shape[1] % (scheme.group_size or 1)}
    kept = {key for each in classes for tower in each.towers(odd) for key in tower}
    if _layout(scheme) == "pack-quantized":
        kept |= {key for each in classes for key in each.unpackable_towers(_keys(layers))}
    layers = {name: weight for name, weight in layers.items() if weight.name not in kept}
    if not layers:
        raise ValueError(
            "it has no nn.Linear to quantise, and compressed-tensors can't hold GPT-2's Conv1D; "
            f"load_model can quantise those, with weights={scheme.format!r}"
        )
    common = math.gcd(*(weight.shape[1] for weight in layers.values()))
    if scheme.group_size and common % scheme.group_size:
        sizes = [str(size) for size in (GROUP_STEP, 64, 128, 256) if common % size == 0]
        name = next(name for name, w in layers.items() if w.shape[1] % scheme.group_size)
        raise ValueError(
            f"{name} has {layers[name].shape[1]} inputs, which compressed-tensors can't split into "
            f"groups of {scheme.group_size}; pass --group-size {' or '.join([*sizes, 'channel'])}"
        )
    return layers


def _needs_weight_attribute(model: torch.nn.Module, name: str) -> bool:
    parent, _, attribute = name.rpartition(".")
    return needs_weight_attribute(type(model.get_submodule(parent)).__name__, attribute)


def _keys(layers: dict[str, StoredTensor]) -> set[str]:
    return {weight.name for weight in layers.values()}


def _check_transformers_opens(
    classes: list[Opener], layers: dict[str, StoredTensor], scheme: PackScheme
) -> None:
    keys, is_packed = _keys(layers), _layout(scheme) == "pack-quantized"
    for each in classes:
        if obstacle := each.obstacle(keys, scheme.format, is_packed):
            opens_fp8 = not any(other.obstacle(keys, "fp8", False) for other in classes)
            raise ValueError(
                f"Transformers can't open {scheme.format} {obstacle}; "
                f"{'pass --format fp8, or ' * opens_fp8}quantise while loading, with load_model's "
                f"weights={scheme.format!r}"
            )


def _left_dense(
    checkpoint: Checkpoint, classes: list[Opener], layers: dict[str, StoredTensor]
) -> list[str]:
    """By each class's names, and by the stored ones for libraries that have their own classes."""
    modules = dict(checkpoint.skeleton.named_modules())
    quantized = _keys(layers)
    names = {name for each in classes for name in each.dense_layers(quantized)}
    for key, tensor in checkpoint.tensors.items():
        name = key.removesuffix(".weight")
        if name != key and len(tensor.shape) == 2 and key not in quantized and name not in modules:
            names.add(name)
    return sorted(names)


def _layout(scheme: PackScheme) -> str:
    if _CODE_TYPES[scheme.format] == "float":
        return "float-quantized" if scheme.activations else "naive-quantized"
    return "int-quantized" if scheme.activations else "pack-quantized"


def _config(scheme: PackScheme, ignored: list[str]) -> dict[str, Any]:
    numbers = {
        "num_bits": FORMATS[scheme.format].bits,
        "type": _CODE_TYPES[scheme.format],
    }
    weights = {
        **numbers,
        "symmetric": not scheme.zero_point,
        "strategy": "group" if scheme.group_size else "channel",
        "group_size": scheme.group_size,
        "dynamic": False,
    }
    inputs = {**numbers, "symmetric": True, "strategy": "token", "dynamic": True}
    if scheme.group_size:
        inputs |= {"strategy": "group", "group_size": scheme.group_size}
    group = {
        "targets": ["Linear"],
        "format": _layout(scheme),
        "weights": weights,
        "input_activations": inputs if scheme.activations else None,
    }
    return {
        "quant_method": "compressed-tensors",
        "format": _layout(scheme),
        "quantization_status": "compressed",
        "config_groups": {"group_0": group},
        "ignore": ignored,
    }


def _write_tensors(
    checkpoint: Checkpoint, layers: dict[str, StoredTensor], scheme: PackScheme, shards: ShardWriter
) -> dict[str, RoundingError]:
    layer_of = {weight.name: name for name, weight in layers.items()}
    total = _stored_bytes(checkpoint)
    errors = {}
    with tqdm(
        total=total, desc="Quantising", unit="B", unit_scale=True, leave=False, disable=None
    ) as progress:
        for key, tensor in checkpoint.tensors.items():
            if key in layer_of:
                parts, errors[layer_of[key]] = _quantize(tensor, scheme, checkpoint.dtype)
                for suffix, part in parts.items():
                    shards.add(key.removesuffix("weight") + suffix, part)
            else:
                shards.add(key, _read_checked(tensor))
            progress.update(tensor.nbytes)
    shards.finish()
    return errors


def _read_checked(stored: StoredTensor) -> torch.Tensor:
    tensor = stored.read()
    if tensor.dtype in FLOAT_DTYPES and tensor.numel():
        extremes = torch.stack(torch.aminmax(tensor))
        # A stored mask may hold infinities.
        if extremes.isnan().any() or (stored.name.endswith(".weight") and extremes.isinf().any()):
            raise ValueError(f"{stored.name} has non-finite values")
    return tensor


def _quantize(
    stored: StoredTensor, scheme: PackScheme, dtype: torch.dtype
) -> tuple[dict[str, torch.Tensor], RoundingError]:
    matrix = stored.read().to(dtype)
    try:
        weight = scheme.pack(matrix)
    except ValueError as error:
        raise ValueError(f"{stored.name}: {error}") from error
    error_norms = RoundingError(_norm(weight.dequantize(torch.float32).sub_(matrix)), _norm(matrix))
    codes, scales, zeros = weight.unpack()
    if _layout(scheme) != "pack-quantized":
        return {"weight": codes, "weight_scale": scales}, error_norms
    bits = FORMATS[scheme.format].bits
    parts = {
        "weight_packed": pack_words(codes, bits),
        "weight_scale": scales,
        "weight_shape": torch.tensor(codes.shape, device="cpu"),
    }
    if zeros is not None:
        parts["weight_zero_point"] = pack_words(zeros.T.to(torch.int8), bits).T
    return parts, error_norms


def _norm(matrix: torch.Tensor) -> float:
    # By rows, because one fp32 sum of millions of squares loses the later ones.
    return float(torch.linalg.vector_norm(matrix, dim=1, dtype=torch.float32).double().norm())
