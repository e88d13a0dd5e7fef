"""Which platform each framework's devices belong to, with the frameworks patched to look like vendors' builds."""

import importlib.util
import subprocess
import sys
from pathlib import Path
from types import ModuleType, SimpleNamespace

import numpy as np
import pytest
from vendor_stand_ins import pose_as

import moe_hal as mh
from moe_hal._dispatch import platform as _platform
from moe_hal._dispatch import registry
from moe_hal._dispatch.platform import platform_of_device
from moe_hal._frameworks import Device, framework_named
from moe_hal.plugin import Backend


@pytest.fixture(autouse=True)
def no_hygon_toolkit(monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path))
    for name in ("ROCM_PATH", "ROCM_HOME"):
        monkeypatch.delenv(name, raising=False)


def torch_build(monkeypatch, hip=None, name="", arch="", xmlir=False, version="2.5.1"):
    torch = pytest.importorskip("torch")
    fw = framework_named("torch")
    monkeypatch.setattr(torch.version, "hip", hip)
    monkeypatch.setattr(torch, "__version__", version)
    monkeypatch.setattr(fw, "version", version)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: SimpleNamespace(name=name, gcnArchName=arch))
    if xmlir:
        monkeypatch.setitem(sys.modules, "torch_xmlir", ModuleType("torch_xmlir"))
    return fw


def paddle_build(monkeypatch, rocm=False, name=""):
    paddle = pytest.importorskip("paddle")
    fw = framework_named("paddle")
    monkeypatch.setattr(paddle, "is_compiled_with_cuda", lambda: True)
    monkeypatch.setattr(paddle, "is_compiled_with_rocm", lambda: rocm)
    monkeypatch.setattr(paddle.device.cuda, "get_device_properties", lambda _: SimpleNamespace(name=name))
    return fw


TORCH_BUILDS = [
    ("cuda", {}, "cuda", "nvidia"),
    ("cuda", {"xmlir": True}, "xpu", "kunlunxin"),
    ("cuda", {"hip": "6.1", "arch": "gfx928:sramecc+:xnack-"}, "dcu", "rocm"),
    ("cuda", {"hip": "6.1", "arch": "gfx936"}, "dcu", "rocm"),
    ("cuda", {"hip": "5.7", "arch": "gfx906", "name": "Z100L"}, "dcu", "rocm"),
    ("cuda", {"hip": "5.7", "arch": "gfx906", "version": "2.1.0+das1.1.dtk2404"}, "dcu", "rocm"),
    ("cuda", {"hip": "5.7", "arch": "gfx906"}, "rocm", "rocm"),
    ("cuda", {"hip": "6.2", "arch": "gfx942:sramecc+", "name": "AMD Instinct MI300X"}, "rocm", "rocm"),
    ("cuda", {"version": "2.6.0+metax3.0"}, "metax", "metax"),
    ("cuda", {"version": "2.4.1+corex.4.3"}, "iluvatar", "iluvatar"),
    ("xpu", {}, "intel_gpu", "intel_gpu"),
    ("hpu", {}, "hpu", "gaudi"),
    ("npu", {}, "npu", "npu"),
    ("cpu", {"hip": "6.1", "xmlir": True}, "cpu", "cpu"),
]
PADDLE_BUILDS = [
    ("gpu", {}, "cuda", "nvidia"),
    ("gpu", {"rocm": True, "name": "K100_AI"}, "dcu", "rocm"),
    ("gpu", {"rocm": True, "name": "BW1000"}, "dcu", "rocm"),
    ("gpu", {"rocm": True, "name": "AMD Instinct MI210"}, "rocm", "rocm"),
    ("xpu", {}, "xpu", "kunlunxin"),
    ("intel_hpu", {}, "hpu", "gaudi"),
    *((kind, {}, kind, kind) for kind in ("npu", "gcu", "iluvatar_gpu", "metax_gpu", "cpu")),
]


@pytest.mark.parametrize(
    ("make", "kind", "build", "platform", "hardware"),
    [*((torch_build, *row) for row in TORCH_BUILDS), *((paddle_build, *row) for row in PADDLE_BUILDS)],
)
def test_platform_with_and_without_its_backend(monkeypatch, make, kind, build, platform, hardware):
    fw = make(monkeypatch, **build)
    found = platform_of_device(fw, Device(kind))
    assert found.name == platform
    assert [getattr(found, f"is_{name}")() for name in ("cuda", "xpu", "hpu", "dcu", "cpu")] == [
        platform == name for name in ("cuda", "xpu", "hpu", "dcu", "cpu")
    ]

    others = {name: backend for name, backend in registry.backends().items() if name != platform}
    monkeypatch.setattr(_platform, "backends", lambda: others)
    registry.REGISTRY.platforms.clear()
    assert platform_of_device(fw, Device(kind)).name == hardware


@pytest.mark.parametrize(("name", "platform"), [("Device 66a1", "dcu"), ("AMD Instinct MI210", "rocm")])
@pytest.mark.parametrize("sign", ["tool", "path"])
def test_paddle_rocm_device_is_settled_by_the_toolkit_only_if_its_name_is_not(
    monkeypatch, tmp_path, sign, name, platform
):
    fw = paddle_build(monkeypatch, rocm=True, name=name)
    if sign == "tool":
        (tmp_path / "hy-smi").touch(0o755)
    else:
        monkeypatch.setenv("ROCM_PATH", str(tmp_path / "dtk-25.04"))
    assert platform_of_device(fw, Device("gpu")).name == platform


@pytest.mark.parametrize("framework", ["paddle", "torch"])
@pytest.mark.parametrize("hardware", ["kunlunxin", "intel_gpu", "gaudi", "npu"])
def test_other_hardware_never_reaches_cuda_or_the_fused_router(monkeypatch, framework, hardware):
    target = pose_as(monkeypatch, framework, hardware)
    monkeypatch.delitem(registry.backends(), "cpu")
    logits, bias = target.tensor(np.zeros((2, 8)), "float32"), target.tensor(np.zeros(8), "float32")
    config = mh.RouterConfig(2, "sigmoid", n_group=2, fused=True)
    assert mh.explain(mh.route, logits, config, bias=bias).backend == "composite"
    with pytest.raises(mh.UnsupportedError, match=f"the tensors are on {target.platform}"):
        mh.route(logits, config, bias=bias, backend="cuda")


def test_detection_that_raises_costs_only_that_backend(add_backends):
    add_backends(Backend("broken", list, detect=lambda fw, device: 1 / 0, priority=99))
    with pytest.warns(mh.FallbackWarning, match="'broken' failed to load.*ZeroDivisionError"):
        assert mh.platform_of(np.zeros(1)).is_cpu()


def test_current_platform_is_the_first_accelerator(monkeypatch):
    fw = torch_build(monkeypatch, xmlir=True)
    monkeypatch.setattr(_platform, "installed_frameworks", lambda: ["torch", "numpy"])
    monkeypatch.setattr(fw, "accelerators", list)
    assert mh.current_platform().is_cpu()
    monkeypatch.setattr(fw, "accelerators", lambda: [Device("cuda", 3)])
    assert mh.current_platform().is_xpu()


def test_framework_that_cannot_load_is_passed_over(monkeypatch):
    def named(name):
        if name == "paddle":
            raise ImportError("libcudnn.so: cannot open shared object file")
        return framework_named(name)

    monkeypatch.setattr(_platform, "installed_frameworks", lambda: ["paddle", "numpy"])
    monkeypatch.setattr(_platform, "framework_named", named)
    with pytest.warns(mh.FallbackWarning, match="cannot use the installed paddle.*libcudnn"):
        assert mh.current_platform().is_cpu()
    assert [fw.name for fw, _ in _platform.devices()] == ["numpy"]


def test_torch_lists_the_current_device_first(monkeypatch):
    torch = pytest.importorskip("torch")
    answers = {"is_available": True, "is_initialized": True, "device_count": 3, "current_device": 2}
    for name, answer in answers.items():
        monkeypatch.setattr(torch.cuda, name, lambda answer=answer: answer)
    assert framework_named("torch").accelerators()[:3] == [Device("cuda", n) for n in (2, 0, 1)]


def test_paddle_gpu_build_counts_its_devices(monkeypatch):
    fw, paddle = paddle_build(monkeypatch), sys.modules["paddle"]
    monkeypatch.setattr(paddle.device, "get_available_custom_device", list)
    monkeypatch.setattr(paddle.device, "is_compiled_with_xpu", bool)
    monkeypatch.setattr(paddle.device, "get_device", lambda: "gpu:1")
    monkeypatch.setattr(paddle.device.cuda, "device_count", lambda: 0)
    assert fw.accelerators() == []
    monkeypatch.setattr(paddle.device.cuda, "device_count", lambda: 2)
    assert fw.accelerators() == [Device("gpu", 1), Device("gpu", 0)]


@pytest.mark.filterwarnings("ignore:(?s).*is deprecated since")
def test_paddle_stream_is_the_one_that_its_public_api_gives(monkeypatch):
    fw, paddle = paddle_build(monkeypatch), sys.modules["paddle"]
    monkeypatch.setattr(paddle.base.core, "_get_current_stream", lambda n: SimpleNamespace(cuda_stream=100 + n))
    assert fw.stream(Device("gpu", 2)) == paddle.device.cuda.current_stream(2).cuda_stream == 102


def test_import_and_discovery_load_no_framework():
    script = (
        "import sys, moe_hal; from moe_hal._dispatch.registry import backends, kernels_of, load_errors;"
        "assert 'moe_hal.backends' not in sys.modules;"
        "[kernels_of(backend) for backend in backends().values()];"
        "assert not load_errors, load_errors;"
        "assert not {'torch', 'paddle', 'transformers'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", script], cwd=Path(__file__).parents[2], check=True)


@pytest.mark.skipif(not importlib.util.find_spec("paddle"), reason="needs Paddle")
def test_paddle_needs_no_pytorch():
    script = """
import sys
sys.modules["torch"] = None
import moe_hal.integrations.fastdeploy, moe_hal.nn.paddle, moe_hal.parallel, moe_hal.rl
from moe_hal._cli import main
from moe_hal.testing import Target, conformance

assert main(["demo", "--framework", "paddle"]) == 0
for case in {case.op: case for case in reversed(conformance.cases())}.values():
    assert (result := conformance.run(case, Target("paddle"))).status == "pass", result
"""
    subprocess.run([sys.executable, "-c", script], cwd=Path(__file__).parents[2], check=True)
