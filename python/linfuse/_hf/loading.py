"""load_model: from a checkpoint and adapter folders to a model that serves them."""

from __future__ import annotations

import os
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import asdict, replace
from typing import Any, Literal

import torch

from linfuse._checkpoint.stored_experts import DenseExperts
from linfuse._checkpoint.stored_layers import PackScheme, QuantizedLayer
from linfuse._files.hub import HubOptions
from linfuse._files.messages import naming_adapter, naming_checkpoint
from linfuse._group_size import PER_CHANNEL, group_size_for
from linfuse._hf.adapter_registry import check_adapter_name
from linfuse._hf.attaching import attach_adapters
from linfuse._hf.checkpoint.reader import Checkpoint
from linfuse._hf.checkpoint.skeleton import check_model_class
from linfuse._hf.conversion import convert_model
from linfuse._hf.experts.kinds import is_in_registry
from linfuse._hf.given_model import copy_for_conversion
from linfuse._hf.layer_options import LayerOptions
from linfuse._hf.layers import Adaptable
from linfuse._hf.sharding import check_group, check_shardable, shard_model
from linfuse._native import FLOAT_DTYPES, resolve_device
from linfuse._peft.folder import Adapter, read_adapter

_DTYPE_NAMES = {
    "auto": None,
    **dict.fromkeys(["float32", "fp32", "float"], torch.float32),
    **dict.fromkeys(["float16", "fp16", "half"], torch.float16),
    **dict.fromkeys(["bfloat16", "bf16"], torch.bfloat16),
}
_CALLER = 4  # frames up from a helper of load_model, past its decorator


@torch.inference_mode(False)  # PyTorch counts no writes to an inference tensor, which DoRA needs
def load_model(
    name_or_folder: str | os.PathLike[str] | torch.nn.Module,
    weights: str | None = None,
    adapters: Mapping[str, str | os.PathLike[str]] | None = None,
    dtype: torch.dtype | str | None = None,
    device: torch.device | str | None = None,
    *,
    group_size: int | Literal["channel"] | None = None,
    zero_point: bool = False,
    activations: str | None = None,
    slots: int = 16,
    max_rank: int = 256,
    head_slots: int = 4,
    batch_invariant: bool = False,
    tp_group: torch.distributed.ProcessGroup | None = None,
    model_class: type | None = None,
    attn_implementation: str | None = None,
    revision: str | None = None,
    token: str | bool | None = None,
    cache_dir: str | os.PathLike[str] | None = None,
    subfolder: str | None = None,
    local_files_only: bool = False,
) -> Any:
    """Load a Transformers model whose linear layers are linfuse's.

    The result is an instance of the checkpoint's Transformers class. It gains `load_adapter`
    and `set_adapter`, and its `forward` and `generate` take `adapter_names`: for each row or for
    all, the name of an adapter or "__base__".

    Args:
        name_or_folder: A model's name on the Hugging Face Hub, or its folder. Or a Transformers
            model, which is copied and left as it was.
        weights: None keeps the checkpoint's format, dense or quantised. "int8", "int4",
            "fp8", "mxfp4", "nvfp4" or "nf4" quantises a dense checkpoint, all but its output head
            and its routers.
        adapters: PEFT LoRA folders or Hub names, by the names that will select them.
        dtype: The type of activations, adapters and dense weights; the checkpoint's by default.
        device: Where the model runs; by default PyTorch's default device, or a given model's.
        group_size: How many inputs share a scale: a multiple of 32, or "channel" for all. The
            default is 64 for int4, a 4-bit float's own, and otherwise "channel".
        zero_point, activations: As in `pack`.
        slots: How many adapters are on the device at once. Any number may be loaded.
        max_rank: The highest rank that an adapter may have.
        head_slots: How many saved heads are on the device at once.
        batch_invariant: As in `linear`, for linear layers and experts. Attention stays PyTorch's.
        tp_group: Shard the model over these ranks, which must then all make the same calls.
        model_class: A class of Transformers, auto or not, in place of the checkpoint's own.
        attn_implementation, revision, subfolder: As in `from_pretrained`.
        token, cache_dir, local_files_only: As in `from_pretrained`, and for `adapters` too.
    """
    if isinstance(group_size, str) and group_size != PER_CHANNEL:
        raise ValueError(
            f"load_model: group_size is {group_size!r}, expected a number or {PER_CHANNEL!r}"
        )
    format = "dense" if weights is None else weights
    scheme = PackScheme(format, group_size_for(format, group_size), zero_point, activations)
    if device is None:
        device = getattr(name_or_folder, "device", torch.get_default_device())
    target = resolve_device("load_model", device)
    # A model that needs several devices is whole only on the host.
    first_device = target if tp_group is None else torch.device("cpu")
    options = LayerOptions(scheme, slots, max_rank, first_device, batch_invariant)
    # Whatever can fail without the model does so first: a checkpoint may take minutes.
    dtype = _checked_dtype(dtype)
    _check_options(options, head_slots)
    if model_class is not None:
        check_model_class(model_class)
    if tp_group is not None:
        check_group(tp_group)
    hub = HubOptions(revision, token, cache_dir, subfolder, local_files_only)
    first_adapters = _read_adapters(
        {} if adapters is None else adapters, replace(hub, revision=None, subfolder=None)
    )

    layers: Sequence[Adaptable]
    subject = name_or_folder if isinstance(name_or_folder, str | os.PathLike) else "the given model"
    with naming_checkpoint("load_model", subject):
        if isinstance(name_or_folder, str | os.PathLike):
            with Checkpoint(name_or_folder, dtype, model_class, hub) as checkpoint:
                if tp_group is not None:
                    check_shardable(checkpoint.skeleton.config, tp_group.size())
                quantized = checkpoint.quantized_layers()
                if quantized and weights is not None:
                    _check_agrees(scheme, group_size, quantized)
                    options = replace(options, scheme=PackScheme("dense"))
                    _warn_of_stored_dense_experts(checkpoint, weights)
                _warn_of_skipped_activations(checkpoint.source.name, quantized)
                model = checkpoint.load_without_layers(attn_implementation)
                layers = convert_model(model, options, checkpoint.layers, checkpoint.experts)
            names, lacking = checkpoint.names, checkpoint.missing.modules
        else:
            if model_class or revision or subfolder:
                raise ValueError("model_class, revision and subfolder are for a name or a folder")
            model = copy_for_conversion(name_or_folder, dtype)
            if tp_group is not None:
                check_shardable(model.config, tp_group.size())
            if attn_implementation is not None:
                model.set_attn_implementation(attn_implementation)
            layers = convert_model(model, options, {}, {})
            names, lacking = [model.name_or_path or ""], frozenset()
        if not layers:
            raise ValueError(f"{type(model).__name__} has no linear layer to replace")
        if options.scheme.format != "dense":
            _warn_of_dense_experts(model)
        if tp_group is not None:
            layers = shard_model(model, tp_group, target)
    registry = attach_adapters(model, layers, head_slots, names, lacking)
    for name, adapter in first_adapters.items():
        registry.load(name, adapter)
    return model.eval()


def _checked_dtype(dtype: torch.dtype | str | None) -> torch.dtype | None:
    if isinstance(dtype, str) and (name := dtype.removeprefix("torch.")) in _DTYPE_NAMES:
        return _DTYPE_NAMES[name]
    if isinstance(dtype, str) or (dtype is not None and dtype not in FLOAT_DTYPES):
        raise ValueError(
            f"load_model: dtype is {dtype!r}, expected None, 'auto', or float32, float16 or "
            "bfloat16 as a type or a name"
        )
    return dtype


def _check_options(options: LayerOptions, head_slots: object) -> None:
    if type(head_slots) is not int or head_slots < 0:
        raise ValueError(f"load_model: head_slots is {head_slots!r}, expected an integer from 0 up")
    if not isinstance(options.batch_invariant, bool):
        raise TypeError(
            f"load_model: batch_invariant is {options.batch_invariant!r}, expected True or False"
        )
    try:
        options.scheme.check()
        options.pool(1, [1], torch.float16)
    except ValueError as error:
        raise ValueError(f"load_model: {error}") from error


def _read_adapters(
    folders: Mapping[str, str | os.PathLike[str]], hub: HubOptions
) -> dict[str, Adapter]:
    if not isinstance(folders, Mapping):
        raise TypeError(f"load_model: adapters is {folders!r}, expected {{name: folder}}")
    adapters = {}
    for name, folder in folders.items():
        check_adapter_name(name)
        with naming_adapter(name):
            adapters[name] = read_adapter(folder, hub)
    return adapters


def _check_agrees(
    asked: PackScheme, group_size: int | str | None, layers: list[QuantizedLayer]
) -> None:
    """Only what the caller gave must agree. `asked` also holds the default group size."""
    given = {
        "weights": asked.format,
        "group_size": group_size,
        "zero_point": asked.zero_point,
        "activations": asked.activations,
    }
    for scheme in dict.fromkeys(layer.scheme for layer in layers):
        size = scheme.group_size or PER_CHANNEL
        stored = asdict(scheme) | {"weights": scheme.format, "group_size": size}
        for argument, value in given.items():
            if value and value != stored[argument]:
                raise ValueError(
                    f"{argument} is {value!r}, but it is already quantised, to {scheme}; leave "
                    "weights=None to keep that, or quantise the original model"
                )


def _warn_of_dense_experts(model: torch.nn.Module) -> None:
    if kinds := sorted({type(each).__name__ for each in model.modules() if is_in_registry(each)}):
        warnings.warn(
            f"load_model: linfuse leaves {', '.join(kinds)} to Transformers, so those experts stay "
            "unquantised",
            stacklevel=_CALLER,
        )


def _warn_of_stored_dense_experts(checkpoint: Checkpoint, weights: str) -> None:
    if any(isinstance(each, DenseExperts) for each in checkpoint.experts.values()):
        warnings.warn(
            f"load_model: {checkpoint.source.name} is quantised but holds unquantised experts, "
            f"which stay so. Open the original model for weights={weights!r} to reach them",
            stacklevel=_CALLER,
        )


def _warn_of_skipped_activations(name: str, layers: list[QuantizedLayer]) -> None:
    if skipped := sorted({x.skipped_activations for x in layers if x.skipped_activations}):
        warnings.warn(
            f"load_model: {name} asks for {'; '.join(skipped)}, which the kernels lack. Those "
            "layers keep their weights, and run with unquantised activations",
            stacklevel=_CALLER,
        )
