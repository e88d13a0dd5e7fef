"""Plain floats."""

from __future__ import annotations

from moe_hal._formats.base import Linear, Part, Recipe, WeightFormat
from moe_hal._frameworks import FLOATS, Framework, Tensor


class Dense(WeightFormat):
    name, bits = "dense", None

    @property
    def quantization(self) -> None:
        return None

    def _parts(self, recipe: Recipe) -> dict[str, Part]:
        return {"data": Part(FLOATS)}

    def _decode(self, fw: Framework, linear: Linear) -> Tensor:
        return fw.cast(linear.data, "float32")

    def _encode(self, fw: Framework, values: Tensor, layout: str, recipe: Recipe) -> dict[str, tuple[Tensor, str]]:
        return {"data": (values, "float32")}


FORMATS = (Dense(),)
