"""What is known of each family of models. Any other still loads, and takes the general paths."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class Family:
    """Modules go by class name, because other families have the same attributes and other
    arithmetic. They are recognised within any model, such as a Llama behind a vision tower.
    """

    # Its q_proj, k_proj and v_proj take one input.
    qkv_attention: str | None = None
    # down_proj(act_fn(gate_proj(x)) * up_proj(x)), with the config's hidden_act.
    gated_mlp: str | None = None
    # c_proj(act(c_fc(x))), with the config's activation_function.
    ungated_mlp: str | None = None
    # A subclass of nn.Linear that computes the same. Others may not, as MoE routers don't.
    plain_linear: str | None = None
    # Tests show that all its layers get [rows, tokens].
    plain_rows: bool = False
    # Its decode step is tested to decide nothing on the host that changes from token to token.
    replays: bool = False
    # Its attention infers the number of heads from q, k and v, and normalises only within a head.
    shards: bool = False


def _like_llama(prefix: str) -> Family:
    return Family(
        qkv_attention=f"{prefix}Attention",
        gated_mlp=f"{prefix}MLP",
        plain_rows=True,
        replays=True,
        shards=True,
    )


# By the config's model_type.
FAMILIES = {
    "falcon": Family(plain_linear="FalconLinear"),
    "gemma": Family(plain_rows=True, replays=True),
    "gpt2": Family(ungated_mlp="GPT2MLP", plain_rows=True, replays=True),
    "gpt_neox": Family(plain_rows=True, replays=True),
    "llama": _like_llama("Llama"),
    "mistral": _like_llama("Mistral"),
    "qwen2": _like_llama("Qwen2"),
    "qwen3": _like_llama("Qwen3"),
    "whisper": Family(plain_rows=True),
}
QKV_ATTENTIONS = {each.qkv_attention for each in FAMILIES.values() if each.qkv_attention}
GATED_MLPS = {each.gated_mlp for each in FAMILIES.values() if each.gated_mlp}
UNGATED_MLPS = {each.ungated_mlp for each in FAMILIES.values() if each.ungated_mlp}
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
