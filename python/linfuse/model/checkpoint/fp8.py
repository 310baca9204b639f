"""Native fp8 checkpoints, scaled per tensor or per block."""

from __future__ import annotations

import torch

from linfuse.model.checkpoint.settings import LayerList, Settings
from linfuse.model.checkpoint.stored_layers import LayerTensors, PackScheme, QuantizedLayer


class Fp8:
    def __init__(self, settings: Settings) -> None:
        settings.choice("fmt", ["e4m3"], "e4m3")
        settings.require_unset({"kv_cache_scheme": "a quantised KV cache"})
        has_blocks = "weight_block_size" in settings.fields
        self._block = settings.block("weight_block_size") if has_blocks else None
        schemes = ["dynamic"] if has_blocks else ["dynamic", "static"]
        self._is_static = settings.choice("activation_scheme", schemes, "dynamic") == "static"
        self._unquantized = LayerList(settings, "ignored_layers", "modules_to_not_convert")

    def read_layer(self, layer: LayerTensors) -> QuantizedLayer | None:
        # Despite its name, the second multiplies too.
        scale_names = [name for name in ("weight_scale", "weight_scale_inv") if name in layer]
        # Few configs trouble to list the head.
        if self._unquantized.has(layer.names) or (layer.is_head and not scale_names):
            return None
        rows, columns = self._block or (None, None)
        group_size, groups = layer.groups(columns)
        usual_name = "weight_scale_inv" if self._block else "weight_scale"
        read_scales = layer.take_scales(next(iter(scale_names), usual_name), rows, groups)
        codes = layer.take("weight", [torch.float8_e4m3fn], (layer.n, layer.k))
        return QuantizedLayer(
            # Beside blocks, activations have a scale for each group, which the kernels lack.
            PackScheme("fp8", group_size, activations=None if self._block else "fp8"),
            (layer.n, layer.k),
            codes.copy_to,
            read_scales,
            activation_scale=layer.take_activation_scale() if self._is_static else None,
        )
