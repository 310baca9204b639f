"""The built-in linear modules. Every call is one fused `linear`."""

import math
from typing import Any, ClassVar

import torch

from linfuse import _native
from linfuse._ops import linear
from linfuse.compat.deepspeed._config import ActivationType, DSLinearConfig, is_gated
from linfuse.compat.deepspeed._registry import DSLinearBase, DSLinearRegistry
from linfuse.weight import Weight, pack

_ACTIVATIONS: dict[int, str | None] = {
    ActivationType.GELU: "gelu_tanh",
    ActivationType.RELU: "relu",
    ActivationType.SILU: "silu",
    ActivationType.GEGLU: "gelu_tanh",
    ActivationType.ReGLU: "relu",
    ActivationType.SiGLU: "silu",
    ActivationType.IDENTITY: None,
}


class _FusedLinear(DSLinearBase):
    _OPTIONS: ClassVar[tuple[str, ...]] = ()

    def __init__(
        self, config: DSLinearConfig, implementation_config: dict[str, Any] | None = None
    ) -> None:
        super().__init__(config, implementation_config)
        if not self.supports_config(config):
            raise ValueError(f"{self.name()}: it does not support {config}")
        if unknown := self._implementation_config.keys() - self._OPTIONS:
            raise ValueError(
                f"{self.name()}: implementation_config has {', '.join(sorted(unknown))}, "
                f"expected {' or '.join(self._OPTIONS) or 'nothing'}"
            )
        self._activation = _ACTIVATIONS[config.activation]
        self._gate = "interleaved" if is_gated(config.activation) else None
        self._weight_shape = (config.out_channels * (2 if self._gate else 1), config.in_channels)
        self._output: torch.Tensor | None = None

    @staticmethod
    def supports_config(config: DSLinearConfig) -> bool:
        return (
            config.activation in _ACTIVATIONS
            and config.input_dtype in _native.FLOAT_DTYPES
            and config.output_dtype in _native.FLOAT_DTYPES
        )

    @property
    def output(self) -> torch.Tensor:
        if self._output is not None:
            return self._output
        device = "cuda" if torch.cuda.is_available() else "cpu"
        return self._output_on(_native.resolve_device(self.name(), device))

    def transform_param(self, param: torch.Tensor) -> Any:
        name = f"{self.name()}.transform_param"
        param = _native.check_tensor(name, "param", param).detach()
        if param.shape == self._weight_shape[:1]:
            return param.to(self._config.output_dtype)
        if param.shape != self._weight_shape:
            raise ValueError(
                f"{name}: param has shape {list(param.shape)}, expected a weight "
                f"{list(self._weight_shape)} or a bias {list(self._weight_shape[:1])}"
            )
        return self._transform_weight(param)

    def forward(
        self, hidden_states: torch.Tensor, w: torch.Tensor | Weight, b: torch.Tensor | None = None
    ) -> torch.Tensor:
        """Returns a view of `output`, which the next call overwrites."""
        config = self._config
        x = _native.check_tensor(self.name(), "hidden_states", hidden_states)
        tokens = math.prod(x.shape[:-1])
        if x.dtype != config.input_dtype or tokens > config.max_tokens:
            raise ValueError(
                f"{self.name()}: hidden_states has {tokens} tokens of {x.dtype}, expected at most "
                f"{config.max_tokens} of {config.input_dtype}"
            )
        if isinstance(w, torch.Tensor | Weight) and w.shape != self._weight_shape:
            raise ValueError(
                f"{self.name()}: w has shape {list(w.shape)}, expected {list(self._weight_shape)}"
            )
        buffer = self._output_on(x.device)
        if x.untyped_storage().data_ptr() == buffer.untyped_storage().data_ptr():
            x = x.clone()  # the last call's result, which this one overwrites
        out = buffer[:tokens].view(*x.shape[:-1], config.out_channels)
        with torch.no_grad():
            return linear(x, w, b, activation=self._activation, gate=self._gate, out=out)

    def _transform_weight(self, weight: torch.Tensor) -> torch.Tensor | Weight:
        return weight.to(self._config.input_dtype).contiguous()

    def _output_on(self, device: torch.device) -> torch.Tensor:
        if self._output is None or self._output.device != device:
            config = self._config
            # A buffer made in inference mode could not be written outside it.
            with torch.inference_mode(False):
                self._output = torch.empty(
                    config.max_tokens, config.out_channels, dtype=config.output_dtype, device=device
                )
        return self._output


@DSLinearRegistry.register_module
class BlasFPLinear(_FusedLinear):
    @staticmethod
    def name() -> str:
        return "blas_fp_linear"


@DSLinearRegistry.register_module
class QuantizedInt8Linear(_FusedLinear):
    """`transform_param` rounds a weight to int8, with one scale per row, and returns a `Weight`."""

    _OPTIONS = ("zero_point",)

    @staticmethod
    def name() -> str:
        return "quantized_w8a16_linear"

    def _transform_weight(self, weight: torch.Tensor) -> Weight:
        zero_point = bool(self._implementation_config.get("zero_point", False))
        return pack(weight, "int8", zero_point=zero_point, gate=self._gate)
