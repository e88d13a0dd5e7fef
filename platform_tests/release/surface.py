"""Describes the public surface of whichever moe_hal is importable.

`released_surface.json` is this script's output for release 0.1.0. It changes only at a release:

    PYTHONPATH=<the release's checkout> python surface.py > released_surface.json
"""

import argparse
import importlib
import inspect
import json
import re

import numpy as np

MODULES = (
    "moe_hal",
    "moe_hal.parallel",
    "moe_hal.rl",
    "moe_hal.plugin",
    "moe_hal.testing",
    "moe_hal.testing.conformance",
    "moe_hal.testing.reference",
    "moe_hal.nn.torch",
    "moe_hal.nn.paddle",
    "moe_hal.integrations.transformers",
    "moe_hal.integrations.fastdeploy",
)
TORCH_OPS = ("route", "permute", "grouped_gemm", "swiglu", "unpermute", "experts", "logits")


def parameters(function):
    """Each as "name", "name=default", "*name" (keyword-only), "name/" (positional-only), "*" or "**"."""
    marks = {"VAR_POSITIONAL": "*", "VAR_KEYWORD": "**", "KEYWORD_ONLY": "*{}", "POSITIONAL_ONLY": "{}/"}
    described = []
    for name, parameter in inspect.signature(function).parameters.items():
        default = "<function>" if inspect.isfunction(parameter.default) else repr(parameter.default)
        suffix = "" if parameter.default is parameter.empty else f"={default}"
        described.append(marks.get(parameter.kind.name, "{}").format(name) + suffix)
    return ", ".join(re.sub(r", ", ",", part) for part in described)


def members(cls):
    """The public attributes that moe_hal's own classes give `cls`. None stands for one that is not called."""
    found = {}
    for owner in reversed([base for base in cls.__mro__ if base.__module__.startswith("moe_hal")]):
        for name in [*vars(owner), *vars(owner).get("__annotations__", ())]:
            if not name.startswith("_") or name in ("__init__", "__call__"):
                value = getattr(cls, name, None)
                is_field = name in getattr(cls, "__dataclass_fields__", ())
                found[name] = parameters(value) if inspect.isroutine(value) and not is_field else None
    return found | ({"__new__": parameters(cls)} if hasattr(cls, "_fields") else {})


def names(module_name):
    module, found = importlib.import_module(module_name), {}
    for name in module.__all__:
        value = getattr(module, name)
        found[name] = parameters(value) if inspect.isroutine(inspect.unwrap(value)) else None
        if inspect.isclass(value):
            found |= {f"{name}.{member}": signature for member, signature in members(value).items()}
    return found


def options():
    from moe_hal._cli import _parser

    (commands,) = (action for action in _parser()._actions if isinstance(action, argparse._SubParsersAction))
    return {
        f"{command} {flag}": {
            "takes": [action.nargs, action.required, repr(action.default)],
            "choices": action.choices and [str(choice) for choice in action.choices],
        }
        for command, parser in commands.choices.items()
        for action in parser._actions
        for flag in action.option_strings or [action.dest]
    }


def torch_schemas():
    import torch

    importlib.import_module("moe_hal.nn.torch")
    return {name: str(getattr(torch.ops.moe_hal, name).default._schema) for name in TORCH_OPS}


def state_dict(framework, quantization):
    """The dtype and shape of each entry, for a layer that has every optional tensor."""
    import moe_hal as mh
    from moe_hal.testing import Target, random_weights

    target = Target(framework)
    routed, shared = (target.weights(random_weights(n, 8, 6, quantization=quantization, biases=True)) for n in (4, 1))
    shapes = {"router_weight": (4, 8), "selection_bias": (4,), "logit_bias": (4,), "shared_gate": (1, 8)}
    tensors = {name: target.tensor(np.zeros(shape, np.float32)) for name, shape in shapes.items()}
    layer = mh.MoELayer(config=mh.RouterConfig(2), weights=routed, shared=shared, **tensors)
    state = layer.as_module().state_dict()
    return {name: f"{target.fw.dtype(tensor)}{list(tensor.shape)}" for name, tensor in state.items()}


if __name__ == "__main__":
    surface = {
        "names": {module: names(module) for module in MODULES},
        "options": options(),
        "torch_schemas": torch_schemas(),
        "state_dicts": {
            f"{framework} {quantization or 'dense'}": state_dict(framework, quantization)
            for framework in ("paddle", "torch")
            for quantization in (None, "fp8_block", "int8")
        },
    }
    print(json.dumps(surface, indent=1))
