"""Imitations of vendors' ops, in NumPy. Each enforces its op's signature, dtypes and layout, and rounds as it does.

`install(monkeypatch, name, fault)` makes the CPU pose as the vendor's device and puts the ops where the adapter
looks for them. They keep the quirks of the vendors' published source. A fault makes one of them subtly wrong, or
stands for another build. They show that an adapter follows that source, and nothing about real hardware.
"""

import functools
import importlib
import inspect
import sys
from types import ModuleType

import pytest

from moe_hal._frameworks import framework_named, installed_frameworks
from moe_hal.plugin import Backend
from moe_hal.testing import Target
from vendor_stand_ins.arithmetic import HALVES
from vendor_stand_ins.dcu import lightop, lightop_code_objects
from vendor_stand_ins.hpu import habana, key_operands_by_address, paddlenlp_ops
from vendor_stand_ins.paddle_native import paddle_kernels
from vendor_stand_ins.xpu import fastdeploy, kunlun_ops

# The framework, the hardware to pose as, and the ops.
VENDORS = {
    "xpu-paddle": ("paddle", "kunlunxin", fastdeploy),
    "xpu-torch": ("torch", "kunlunxin", kunlun_ops),
    "hpu-paddle": ("paddle", "gaudi", paddlenlp_ops),
    "hpu-torch": ("torch", "gaudi", habana),
    "dcu-torch": ("torch", "rocm", lightop),
    "paddle_native-paddle": ("paddle", "some_gpu", paddle_kernels),
    "paddle_native-paddle-xpu": ("paddle", "kunlunxin", functools.partial(paddle_kernels, on_xpu=True)),
}


def pose_as(monkeypatch, framework, hardware):
    """Makes a framework's CPU pass for other hardware, and returns it as a target."""
    pytest.importorskip(framework)
    monkeypatch.setattr(f"moe_hal._frameworks.{framework}_devices.hardware", lambda device: hardware)
    monkeypatch.setattr("moe_hal.backends.dcu._detect._description", lambda fw, device: "K100_AI gfx928")
    monkeypatch.setattr("moe_hal.backends.hip.BACKEND", Backend("hip", list))  # it has stand-ins of its own
    for name in installed_frameworks():  # a real accelerator stays out of the pretence
        if name in sys.modules:
            monkeypatch.setattr(framework_named(name), "accelerators", list)
    return Target(framework)


def _checked_against(real, stand_in):
    """Paddle's wrapper exists without its kernel, so the adapter's arguments can be held to its real signature."""

    def call(*args, **kwargs):
        inspect.signature(real).bind(*args, **kwargs)
        return stand_in(*args, **kwargs)

    return stand_in if real is None else call


def install_ops(monkeypatch, packages):
    for package, functions in packages.items():
        if package == "torch.ops.hpu":
            module = sys.modules["torch"].ops.hpu
        elif package == "torch" or package.startswith("paddle."):
            module = importlib.import_module(package)
        else:
            module = ModuleType(package)
            monkeypatch.setitem(sys.modules, package, module)
            if package == "lightop.op":
                sys.modules["lightop"].op = module
        for function in functions:
            real = getattr(module, function.__name__, None) if package.startswith("paddle.") else None
            monkeypatch.setattr(module, function.__name__, _checked_against(real, function), raising=False)


def install(monkeypatch, name, fault=None):
    framework, hardware, ops = VENDORS[name]
    target = pose_as(monkeypatch, framework, hardware)
    install_ops(monkeypatch, ops(fault))
    if ops is paddlenlp_ops:
        key_operands_by_address(monkeypatch)
    if ops is lightop:
        architecture = "gfx928" if fault == "no code objects" else "gfx936"
        monkeypatch.setenv("LIGHTOP_ASM_DIR", f"{lightop_code_objects().name}/{architecture}/")
    if name.startswith("paddle_native"):
        dtypes = {
            "moe_permute": ["bfloat16"],
            "moe_unpermute": ["bfloat16"],
            "batched_gemm": ["bfloat16", "float32"],
            "swiglu": [*HALVES, "float32"],
        }
        keys = {op: [f"(CPU, Undefined(AnyLayout), {dtype})" for dtype in dtypes[op]] for op in dtypes}
        monkeypatch.setattr("moe_hal._frameworks.paddle_devices._registered_kernels", lambda: keys)
        # The native CPU kernels would come first.
        monkeypatch.setattr("moe_hal._dispatch.platform.backends", lambda: {})
    return target
