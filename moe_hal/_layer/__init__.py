"""A whole MoE layer: router, experts and shared expert."""

from moe_hal._layer.layer import MoELayer, moved_to

__all__ = ["MoELayer", "moved_to"]
