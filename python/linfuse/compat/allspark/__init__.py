"""vLLM's AllSpark W8A16 functions, over linfuse's int8 kernels."""

from linfuse.compat.allspark._ops import allspark_repack_weight, allspark_w8a16_gemm
from linfuse.compat.allspark._quantize import quantize_weights, scalar_types

ALLSPARK_AMPERE_N_ALIGN = 16
ALLSPARK_AMPERE_K_ALIGN = 16
ALLSPARK_AMPERE_M_CUBLAS_THRESHOLD = 1024
ALLSPARK_SUPPORTED_QUANT_TYPES = [scalar_types.uint8b128]

__all__ = [
    "ALLSPARK_AMPERE_K_ALIGN",
    "ALLSPARK_AMPERE_M_CUBLAS_THRESHOLD",
    "ALLSPARK_AMPERE_N_ALIGN",
    "ALLSPARK_SUPPORTED_QUANT_TYPES",
    "allspark_repack_weight",
    "allspark_w8a16_gemm",
    "quantize_weights",
    "scalar_types",
]
