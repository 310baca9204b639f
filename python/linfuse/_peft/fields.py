"""Which fields of adapter_config.json are honoured, which are inert, and which are refused."""

from __future__ import annotations

from typing import Any

from linfuse._files.messages import abridged, bad_value, shown

MERGE_REMEDY = "merge it into its base with PEFT's merge_and_unload(), and load that as the model"

# Fields that change the arithmetic when they are set: the name of the feature, and any remedy.
_UNSUPPORTED_FIELDS = {
    "alora_invocation_tokens": ("activated LoRA", None),
    "arrow_config": ("Arrow routing", "load the adapters that it routes among one by one"),
    "kasa_config": ("KaSA, which alters the base weights,", MERGE_REMEDY),
    "layer_replication": ("layer replication", None),
    "nvfp4_merge_aware": ("rounding the adapted weights to NVFP4", "merge it with Axolotl"),
}
_HONOURED_FIELDS = frozenset(
    {
        "alpha_pattern",
        "enable_lora",
        "ensure_weight_tying",
        "exclude_modules",
        "init_lora_weights",
        "layers_pattern",
        "layers_to_transform",
        "lora_alpha",
        "lora_bias",
        "modules_to_save",
        "peft_type",
        "qalora_group_size",
        "r",
        "rank_pattern",
        "target_modules",
        "target_parameters",
        "task_type",
        "trainable_token_indices",
        "use_bdlora",
        "use_dora",
        "use_qalora",
        "use_rslora",
    }
)
_INERT_FIELDS = frozenset(
    {
        # PEFT's matter only in training, or through init_lora_weights or the tensors in the file.
        "astra_config",
        "auto_mapping",
        "base_model_name_or_path",
        "bias",
        "corda_config",
        "eva_config",
        "fan_in_fan_out",
        "inference_mode",
        "loftq_config",
        "lora_dropout",
        "lora_ga_config",
        "megatron_config",
        "megatron_core",
        "merge_weights",
        "monteclora_config",
        "peft_version",
        "revision",
        "runtime_config",
        "velora_config",
        # How ms-swift and Unsloth Studio trained it.
        "lora_dtype",
        "lorap_emb_lr",
        "lorap_lr_ratio",
        "unsloth_load_in_4bit",
        "unsloth_training_method",
        # Notes that scripts and people add.
        "_comment",
        "_name_or_path",
        "adapter_name",
        "architectures",
        "author",
        "base_model",
        "comment",
        "created_at",
        "description",
        "dropout",
        "dtype",
        "license",
        "model_type",
        "name",
        "notes",
        "remarks",
        "torch_dtype",
        "transformers_version",
        "version",
    }
)
# Other tools' spellings of peft_type.
_METHOD_FIELDS = ("adapter_type", "swift_type")
KNOWN_FIELDS = _HONOURED_FIELDS.union(_INERT_FIELDS, _UNSUPPORTED_FIELDS, _METHOD_FIELDS)

_INITS_THAT_KEEP_THE_BASE = (True, False, None, "gaussian", "eva", "orthogonal", "mica", "nora")
_INITS_THAT_PEFT_CONVERTS = {
    "astra": "Astra",
    "corda": "CorDA",
    "lora_ga": "LoRA-GA",
    "olora": "OLoRA",
    "pissa": "PiSSA",
}


def refuse_what_cannot_be_honoured(fields: dict[str, Any]) -> None:
    _refuse_other_methods(fields)
    _refuse_lora_variants(fields)
    _refuse_an_altered_base(fields.get("init_lora_weights"))
    if unknown := [name for name in fields.keys() - KNOWN_FIELDS if _is_set(name, fields[name])]:
        raise ValueError(
            f"unknown fields are set, and may change what the adapter computes: "
            f"{abridged(list(map(shown, unknown)))}; remove from the config any that don't"
        )


def _is_set(name: str, value: Any) -> bool:
    """PEFT writes every option that it has, and those that are off are null, false or empty."""
    if value == {}:  # This turns a variant on with its default settings.
        return name.endswith("_config") or name.startswith("use_")
    is_a_number = type(value) in (int, float) and name not in KNOWN_FIELDS
    return bool(value) or is_a_number


def _refuse_other_methods(fields: dict[str, Any]) -> None:
    if "lora_parameters" in fields:
        raise ValueError(
            "lora_parameters marks an MLX adapter, and only PEFT's format is supported; merge it "
            "into its base with mlx_lm.fuse, and load that as the model"
        )
    if "alpha" in fields and "lora_alpha" not in fields:
        raise ValueError("the config has alpha but no lora_alpha; rename it if that is its meaning")
    method = fields.get("peft_type")
    if method is None and not {"r", "lora_alpha"} <= fields.keys():
        raise ValueError("the config has no peft_type, expected 'LORA'")
    if method not in (None, "LORA"):
        raise bad_value("peft_type", method, f"'LORA'; if its method allows, {MERGE_REMEDY}")
    for name in _METHOD_FIELDS:
        if fields.get(name) not in (None, "LORA", "LoRA", "lora", "QLoRA", "qlora"):
            raise bad_value(name, fields[name], "'LORA'")


def _refuse_lora_variants(fields: dict[str, Any]) -> None:
    for name, (feature, remedy) in _UNSUPPORTED_FIELDS.items():
        if _is_set(name, fields.get(name)):
            refusal = f"{name} is set, and {feature} is not supported"
            raise ValueError(f"{refusal}; {remedy}" if remedy else refusal)


def _refuse_an_altered_base(init: Any) -> None:
    if (init.lower() if isinstance(init, str) else init) in _INITS_THAT_KEEP_THE_BASE:
        return
    spelling = init.lower().partition("_niter_")[0] if isinstance(init, str) else ""
    method = _INITS_THAT_PEFT_CONVERTS.get(spelling)
    conversion = (
        "convert it to plain LoRA with PEFT's "
        "save_pretrained(..., path_initial_model_for_weight_conversion=...)"
    )
    raise ValueError(
        f"init_lora_weights is {shown(init)}, and {method or 'such'} adapters expect altered base "
        f"weights; {conversion if method else MERGE_REMEDY}"
    )
