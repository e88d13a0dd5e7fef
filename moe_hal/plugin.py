"""What a backend is written against."""

from moe_hal._backend import Backend, Evidence, Kernel
from moe_hal._calls import ExpertsCall, GroupedGemmCall, PermuteCall, RouteCall, SwigluCall, UnpermuteCall
from moe_hal._errors import KernelUnavailable
from moe_hal._frameworks import Device, Framework, Tensor
from moe_hal._platform import hardware_of
from moe_hal._scoring import scores_and_choice

__all__ = [
    "Backend",
    "Device",
    "Evidence",
    "ExpertsCall",
    "Framework",
    "GroupedGemmCall",
    "Kernel",
    "KernelUnavailable",
    "PermuteCall",
    "RouteCall",
    "SwigluCall",
    "Tensor",
    "UnpermuteCall",
    "hardware_of",
    "scores_and_choice",
]
