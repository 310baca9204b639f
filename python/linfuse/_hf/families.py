"""What is known of each family of models. Any other still loads, and takes the general paths."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, Literal

QKV = ("q_proj", "k_proj", "v_proj")
GATE_UP = ("gate_proj", "up_proj")


@dataclass(frozen=True, kw_only=True)
class Attention:
    """q, k and v; RoPE by the family's apply_rotary_pos_emb; the cache; attention; o_proj."""

    # What q_norm and k_norm, which are RMSNorms before RoPE, each span.
    qk_norm: Literal["one head", "all heads"] | None = None
    # Whether a module's settings have it do something else.
    unless: Callable[[Any], bool] | None = None


@dataclass(frozen=True, kw_only=True)
class Block:
    """x + after(self_attn(before(x))) * multiplier, and then the same with mlp. By attribute."""

    # Before and after.
    attention_norms: tuple[str | None, str | None] = ("input_layernorm", None)
    mlp_norms: tuple[str | None, str | None] = ("post_attention_layernorm", None)
    multiplier: str | None = None
    dropouts: tuple[str, ...] = ()


@dataclass(frozen=True)
class UngatedMLP:
    """Its class, and the attributes of its first layer and of the activation after that."""

    kind: str
    layer: str
    activation: str


@dataclass(frozen=True, kw_only=True)
class Family:
    """Modules go by class name, because other families have the same attributes and other
    arithmetic. They are recognised within any model, such as a Llama behind a vision tower.
    """

    # Its q_proj, k_proj and v_proj take one input, or it has a qkv_proj for them.
    attention_class: str | None = None
    attention: Attention | None = None
    block_class: str | None = None
    block: Block | None = None
    # down_proj(act_fn(gate_proj(x)) * up_proj(x)), or that with gate_up_proj and activation_fn.
    gated_mlp: str | None = None
    ungated_mlp: UngatedMLP | None = None
    # x * weight / sqrt(mean(x * x) + variance_epsilon)
    rms_norm: str | None = None
    # x * (1 + weight) / sqrt(mean(x * x) + eps)
    offset_rms_norm: str | None = None
    # A subclass of nn.Linear that computes the same. Others may not, as MoE routers don't.
    plain_linear: str | None = None
    # Tests show that all its layers get [rows, tokens].
    plain_rows: bool = False
    # Its decode step is tested to decide nothing on the host that changes from token to token.
    replays: bool = False
    # Its attention infers the number of heads from q, k and v, and normalises only within a head.
    shards: bool = False


def _like_llama(prefix: str, **differences: Any) -> Family:
    family = Family(
        attention_class=f"{prefix}Attention",
        attention=Attention(),
        block_class=f"{prefix}DecoderLayer",
        block=Block(),
        gated_mlp=f"{prefix}MLP",
        rms_norm=f"{prefix}RMSNorm",
    )
    return replace(family, **differences)


def _like_gemma(prefix: str, **differences: Any) -> Family:
    return _like_llama(prefix, rms_norm=None, offset_rms_norm=f"{prefix}RMSNorm", **differences)


def _layers_only(prefix: str, **differences: Any) -> Family:
    return _like_llama(prefix, attention=None, block=None, rms_norm=None, **differences)


def _clips(attention: Any) -> bool:
    return attention.config.clip_qkv is not None


_ON_EVERY_PATH = {"plain_rows": True, "replays": True, "shards": True}
_HEAD_NORMS, _WHOLE_NORMS = Attention(qk_norm="one head"), Attention(qk_norm="all heads")
_NORMS_AFTER = Block(
    attention_norms=(None, "post_attention_layernorm"),
    mlp_norms=(None, "post_feedforward_layernorm"),
)
_NORMS_AROUND = Block(
    attention_norms=("input_layernorm", "post_attention_layernorm"),
    mlp_norms=("pre_feedforward_layernorm", "post_feedforward_layernorm"),
)

# By the config's model_type.
FAMILIES = {
    "apertus": _like_llama(
        "Apertus",
        attention=_HEAD_NORMS,
        block=Block(
            attention_norms=("attention_layernorm", None), mlp_norms=("feedforward_layernorm", None)
        ),
        gated_mlp=None,
    ),
    "arcee": _like_llama("Arcee", gated_mlp=None),
    "cohere": _layers_only("Cohere"),
    "cohere2": _layers_only("Cohere2"),
    "ernie4_5": _like_llama("Ernie4_5"),
    "exaone4": _like_llama(
        "Exaone4",
        attention=replace(
            _HEAD_NORMS, unless=lambda each: each.sliding_window is not None and not each.is_sliding
        ),
        block=_NORMS_AFTER,
    ),
    "falcon": Family(plain_linear="FalconLinear"),
    "gemma": _like_gemma("Gemma", plain_rows=True, replays=True),
    "gemma2": _like_gemma(
        "Gemma2",
        attention=Attention(unless=lambda each: each.attn_logit_softcapping is not None),
        block=_NORMS_AROUND,
    ),
    "gemma3_text": _like_gemma("Gemma3", attention=_HEAD_NORMS, block=_NORMS_AROUND),
    "glm": _like_llama("Glm"),
    "glm4": _like_llama(
        "Glm4",
        block=Block(
            attention_norms=("input_layernorm", "post_self_attn_layernorm"),
            mlp_norms=("post_attention_layernorm", "post_mlp_layernorm"),
        ),
    ),
    "glm4_moe": _like_llama(
        "Glm4Moe", attention=Attention(unless=lambda each: each.use_qk_norm), replays=True
    ),
    "gpt2": Family(ungated_mlp=UngatedMLP("GPT2MLP", "c_fc", "act"), plain_rows=True, replays=True),
    "gpt_neox": Family(plain_rows=True, replays=True),
    "granite": _like_llama("Granite", block=Block(multiplier="residual_multiplier")),
    "helium": _like_llama("Helium"),
    "hunyuan_v1_dense": _like_llama("HunYuanDenseV1", attention=None),
    "llama": _like_llama("Llama", **_ON_EVERY_PATH),
    "ministral": _like_llama("Ministral"),
    "ministral3": _like_llama("Ministral3", attention=None),
    "mistral": _like_llama("Mistral", **_ON_EVERY_PATH),
    "mixtral": _like_llama("Mixtral", gated_mlp=None, replays=True),
    "olmo": _like_llama("Olmo", attention=Attention(unless=_clips), rms_norm=None),
    "olmo2": _like_llama("Olmo2", attention=_WHOLE_NORMS, block=_NORMS_AFTER),
    "olmo3": _like_llama("Olmo3", attention=_WHOLE_NORMS, block=_NORMS_AFTER),
    "olmoe": _like_llama("Olmoe", attention=replace(_WHOLE_NORMS, unless=_clips), replays=True),
    "phi": _layers_only(
        "Phi", gated_mlp=None, ungated_mlp=UngatedMLP("PhiMLP", "fc1", "activation_fn")
    ),
    "phi3": _like_llama("Phi3", block=Block(dropouts=("resid_attn_dropout", "resid_mlp_dropout"))),
    "qwen2": _like_llama("Qwen2", **_ON_EVERY_PATH),
    "qwen2_moe": _like_llama("Qwen2Moe", replays=True),
    "qwen3": _like_llama("Qwen3", attention=_HEAD_NORMS, **_ON_EVERY_PATH),
    "qwen3_moe": _like_llama("Qwen3Moe", attention=_HEAD_NORMS, replays=True),
    "seed_oss": _like_llama("SeedOss"),
    "smollm3": _like_llama("SmolLM3", attention=Attention(unless=lambda each: not each.use_rope)),
    "stablelm": _layers_only("StableLm"),
    "starcoder2": _like_llama(
        "Starcoder2",
        gated_mlp=None,
        ungated_mlp=UngatedMLP("Starcoder2MLP", "c_fc", "act"),
        rms_norm=None,
    ),
    "whisper": Family(plain_rows=True),
}
QKV_ATTENTIONS = {each.attention_class for each in FAMILIES.values() if each.attention_class}
BLOCKS = {each.block_class: (each, each.block) for each in FAMILIES.values() if each.block}
GATED_MLPS = {each.gated_mlp for each in FAMILIES.values() if each.gated_mlp}
UNGATED_MLPS = {mlp.kind: mlp for each in FAMILIES.values() if (mlp := each.ungated_mlp)}
RMS_NORMS = {each.rms_norm for each in FAMILIES.values() if each.rms_norm}
OFFSET_RMS_NORMS = {each.offset_rms_norm for each in FAMILIES.values() if each.offset_rms_norm}
PLAIN_LINEARS = {each.plain_linear for each in FAMILIES.values() if each.plain_linear}
_UNKNOWN = Family()


def family_of(model_type: str) -> Family:
    return FAMILIES.get(model_type, _UNKNOWN)


def reads_weight_itself(parent_class: str, layer: str) -> bool:
    """Mamba's scan, in any family, multiplies by this weight and would pass an adapter by."""
    return _is_mamba(parent_class) and layer == "dt_proj"


def needs_weight_attribute(parent_class: str, layer: str) -> bool:
    """Transformers initialises and trains these through `weight`, which a packed layer lacks."""
    return _is_mamba(parent_class) and layer in ("x_proj", "out_proj")


def _is_mamba(class_name: str) -> bool:
    return "Mamba" in class_name or class_name.endswith("Mixer")


def is_scaled_embedding(class_name: str) -> bool:
    """Gemma's, BART's and their like, which multiply the rows that they look up by embed_scale."""
    return class_name.endswith("ScaledWordEmbedding")
