"""The float64 reference, the contract's tolerances, and the conformance suite. None of it needs pytest."""

from moe_hal._reference.accuracy import assert_close, assert_same_bits, relative_error, to_numpy, tolerance
from moe_hal._reference.inputs import random_routing, random_weights
from moe_hal._reference.routing import assert_routing, assert_selection
from moe_hal.testing import reference
from moe_hal.testing._target import Target, targets

__all__ = [
    "Target",
    "assert_close",
    "assert_routing",
    "assert_same_bits",
    "assert_selection",
    "random_routing",
    "random_weights",
    "reference",
    "relative_error",
    "targets",
    "to_numpy",
    "tolerance",
]
