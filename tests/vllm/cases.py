"""Tiny models for vLLM to run, each with the dense model that PEFT judges it by."""

from dataclasses import dataclass, field

import torch
from processes import ON_GPU
from stored_checkpoints import Stored, awq, random_codes, save, wide_model
from tiny_models import MIXED, Checkpoint, random_tokens

SIZES = {"hidden_size": 256, "intermediate_size": 512, "head_dim": 64, "vocab_size": 128}
SIZES |= {"tie_word_embeddings": False, "num_key_value_heads": 2}
TOKENS = 4
STATIC_RANGE = 64
ALL_DENSE = "6 fused in dense; 2 fused in dense with the silu gate"
GRAPHS = {"enforce_eager": False, "compilation_config": {"cudagraph_capture_sizes": [2, 8]}}
DTYPE = "float16" if ON_GPU else "float32"
# In the log-probabilities, which the adapters move by over 1.
ROUNDING = 0.03 if ON_GPU else 2e-4
# PEFT does not round the inputs. Steps of 1 / 127 and 1 / 8 move a log-probability this far.
INPUT_ROUNDING = {"int8": 0.15, "fp8": 0.45, "block fp8": 0.45}


def base_model(root, family="llama", **fields):
    return wide_model(root, family, **SIZES | fields)


@dataclass
class Case:
    served: Checkpoint
    exact: Checkpoint
    options: dict = field(default_factory=dict)
    extras: dict = field(default_factory=dict)
    spoiled: str | None = None  # an adapter whose own rows are not judged

    @classmethod
    def dense(cls, base, **options):
        return cls(base, base, options)

    @classmethod
    def quantised(cls, base, root, method, **options):
        stored = Stored(base, root, method)
        exact = save(root / "dequantised", stored.dense_config, stored.dense)
        return cls(*(Checkpoint(each, base.adapters) for each in (stored.save(), exact)), options)

    @property
    def names(self):
        return MIXED if self.options.get("enable_lora", True) else ["__base__"] * len(MIXED)

    @property
    def prompts(self):
        rows = random_tokens(length=44).tolist()
        return [row[:length] for row, length in zip(rows, (44, 5, 21, 1), strict=True)]

    def job(self):
        options = {"model": self.served.folder, "dtype": DTYPE, "max_model_len": 64}
        options |= {"max_num_seqs": 4, "kv_cache_memory_bytes": 1 << 24}
        options |= {"gpu_memory_utilization": 0.02, "enforce_eager": True}
        if lora := self.options.get("enable_lora", True):
            options |= {"enable_lora": True, "max_loras": 2, "max_lora_rank": 8}
        return self.extras | {
            "options": options | self.options,
            "adapters": self.served.adapters if lora else {},
            "prompts": self.prompts,
            "names": self.names,
            "tokens": TOKENS,
        }

    def errors(self, rows, exact=None):
        """How far each row's log-probabilities are from PEFT's on that row alone, at the most."""
        model = (exact or self.exact).peft()
        for prompt, name, row in zip(self.prompts, self.names, rows, strict=True):
            if name == self.spoiled:
                continue
            tokens = torch.tensor([prompt + row["tokens"][:-1]])
            logits = model(input_ids=tokens, adapter_names=[name]).logits[0, -TOKENS:]
            yield (torch.tensor(row["logprobs"]) - logits.log_softmax(-1)).abs().max().item()

    def check(self, result, tolerance=ROUNDING, rows="rows", exact=None):
        assert "error" not in result, result["error"]
        errors = list(self.errors(result[rows], exact))
        assert all(error <= tolerance for error in errors), errors


def account(result):
    """The plugin's line at start-up, from after the model's name."""
    assert "error" not in result, result["error"]
    line = next(each for each in result["log"].splitlines() if "linfuse, on the" in each)
    return line.partition("linfuse, on the")[2].partition(": ")[2]


def awq_with_zeros(group):
    config, make = awq(group)
    return config | {"zero_point": True}, make


def with_strategy(method):
    """vLLM reads a field that linfuse's own loader infers."""
    config, make = method
    weights = config["config_groups"]["group_0"]["weights"]
    weights |= {"type": "int", "strategy": "group" if weights["group_size"] > 0 else "channel"}
    return config, make


def w8a8(format, static=False, by_tensor=False):
    def make(n, k):
        layer = random_codes(n, k, format, rows=None if by_tensor else 1, dtype=torch.float32)
        scale = {"input_scale": torch.tensor([STATIC_RANGE / 448])} if static else {}
        scales = layer.scales[0] if by_tensor else layer.scales
        return layer, {"weight": layer.codes, "weight_scale": scales, **scale}

    kind = {"num_bits": 8, "type": "float" if format == "fp8" else "int"}
    inputs = kind | {"strategy": "tensor" if static else "token", "dynamic": not static}
    scheme = {"weights": kind | {"strategy": "tensor" if by_tensor else "channel"}}
    scheme["input_activations"] = inputs
    config = {"quant_method": "compressed-tensors", "format": f"{kind['type']}-quantized"}
    groups = {"group_0": {"targets": ["Linear"], **scheme}}
    return config | {"config_groups": groups, "ignore": ["lm_head"]}, make
