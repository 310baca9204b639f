"""What a compiled module tells linfuse about a product.

Exported modules store this text, so a field may be added with a default, and never changed.
"""

import dataclasses
import functools
import json
from collections.abc import Sequence

# Its arguments are a form's text, the form's operands, and the tensor to write.
FUNCTION = "linfuse.matmul"
OPERANDS = ("a", "b", "bias", "scale_a", "scale_b", "residual")


@dataclasses.dataclass(frozen=True)
class Form:
    operands: Sequence[str]  # which of OPERANDS follow, in order
    a_axes: Sequence[int] | None = None  # a permutation of the stored axes
    b_axes: Sequence[int] | None = None
    activation: str | None = None
    saturate: bool = False  # the result stops at its type's largest finite value

    def text(self) -> str:
        return json.dumps({name: value for name, value in vars(self).items() if value})


@functools.lru_cache(maxsize=1024)
def parse(text: str) -> Form:
    try:
        form = Form(**json.loads(text))
        known = {"a", "b"} <= {*form.operands} <= {*OPERANDS}
    except (TypeError, ValueError):
        known = False
    if not known:
        raise ValueError(
            f"{FUNCTION}: the form is {text!r}, expected one that this version's offload writes. "
            "A module from a later linfuse may need that version"
        )
    return form
