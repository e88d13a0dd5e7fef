"""The HIP backend's host code, against a stand-in for the runtime. platform_tests/simt runs its kernels."""

from types import SimpleNamespace

import pytest
from kernel_variants import SMALL, blank, blank_batch, blank_weights

import moe_hal as mh
from moe_hal._dispatch import registry
from moe_hal._frameworks import Device, framework_named
from moe_hal.backends.hip import _libraries, _runtime, _targets
from moe_hal.plugin import Backend, KernelUnavailable
from moe_hal.testing import Target

in_both_frameworks = pytest.mark.parametrize("fw", ["paddle", "torch"], indirect=True)


def layer(fw, format="bf16", tokens=50, **options):
    return (*blank_batch(fw, SMALL, format, tokens), blank_weights(fw, SMALL, format, **options))


def chosen(op, *args, **kwargs):
    explanation = mh.explain(op, *args, **kwargs)
    return f"{explanation.backend}:{explanation.kernel}"


def test_expected_support(expected_support, card):
    card("gfx942")
    expected_support("hip-gfx942", Target("numpy"), "hip")


@pytest.mark.parametrize(
    ("target", "options", "kernel"),
    [
        ("gfx942", {"tokens": 1}, "gemv"),
        ("gfx942", {"tokens": 1, "layout": "in_out"}, "matrix"),
        ("gfx942", {"format": "fp32"}, "simt"),
        *((target, {}, "matrix") for target in ("gfx90a", "gfx928", "gfx936", "gfx938", "gfx950")),
        *((target, {"format": "fp8"}, "simt") for target in ("gfx906", "gfx908", "gfx926")),
    ],
)
def test_the_kernel_follows_from_the_card_and_the_call(card, fw, target, options, kernel):
    card(target)
    assert chosen(mh.experts, *layer(fw, **options)) == f"hip:{kernel}"


def test_a_card_of_32_lanes_gets_the_composites_and_compiles_nothing(card, fw):
    runtime = card("gfx1100")
    explanation = mh.explain(mh.experts, *layer(fw))
    assert explanation.backend == "composite" and not runtime.programs
    assert explanation.rejected["hip:simt"].startswith("the card is gfx1100, and the kernels are for gfx906,")


@pytest.mark.parametrize("platform", ["cuda", "xpu", "metax"])
def test_other_platforms_never_hear_of_it(card, fw, platform):
    card("gfx942", platform=platform)
    assert "hip" not in str(mh.explain(mh.swiglu, blank(fw, "float32", 4, 8)))
    with pytest.raises(mh.UnsupportedError, match=f"not hip: the tensors are on {platform}"):
        mh.swiglu(blank(fw, "float32", 4, 8), backend="hip")


def test_it_is_untrusted_and_behind_the_vendors_ops():
    backends = registry.backends()
    assert not backends["hip"].trusted
    order = ["dcu", "hip", "paddle_native", "composite"]
    assert [name for name in backends if name in order] == order


def test_a_backend_detects_a_platform_or_lists_some():
    with pytest.raises(ValueError, match="both detect and platforms"):
        Backend("acme", list, detect=lambda fw, device: True, platforms=("rocm",))
    with pytest.raises(TypeError, match="platforms is 'rocm'; expected a tuple"):
        Backend("acme", list, platforms="rocm")


@in_both_frameworks
@pytest.mark.parametrize("platform", ["dcu", "rocm"])
def test_the_framework_scores_noaux_tc(card, fw, platform):
    runtime, logits = card("gfx906", platform=platform), fw.zeros((5, 256), "float32", blank(fw, "float32", 1))
    (launch,) = runtime.launched_by(mh.route, logits, mh.RouterConfig(8, "sigmoid", 8, 4), bias=logits[0])
    assert dict(launch.program.constants)["SCORING"] == "Scoring::given"


@in_both_frameworks
def test_launches_go_to_the_tensors_device_and_stream_even_in_a_capture(card, fw, monkeypatch):
    runtime = card("gfx942")
    runtime.current_device = 3
    monkeypatch.setattr(type(fw), "stream", staticmethod(lambda device: 77))
    monkeypatch.setattr(type(fw), "is_capturing", lambda self, device: True)
    launches = runtime.launched_by(mh.experts, *layer(fw))
    assert [launch.entry for launch in launches] == ["place_slots", "gemm", "gemm", "unpermute"]
    assert {(launch.device, launch.stream) for launch in launches} == {(0, 77)}
    assert runtime.current_device == 3


@pytest.mark.parametrize(("status", "error"), [(2, MemoryError), (719, RuntimeError)])
def test_a_failed_launch_raises_and_leaves_no_error_for_the_framework(card, fw, status, error):
    runtime = card("gfx942")
    runtime.hipModuleLaunchKernel = lambda *_: setattr(runtime, "last_error", status) or status
    with pytest.raises(error, match=f"HIP error {status} while launching a kernel: the stand-in's error"):
        mh.swiglu(blank(fw, "float32", 4, 8))
    assert runtime.last_error == 0


def test_code_that_does_not_load_falls_back_with_a_warning(card, fw):
    card("gfx942").hipModuleLoadData = lambda module, image: 209
    with pytest.warns(mh.FallbackWarning, match="HIP error 209 while loading code for gfx942"):
        assert chosen(mh.swiglu, blank(fw, "float32", 4, 8)) == "composite:static"


def test_a_grid_that_would_wrap_round_is_refused(card, fw):
    runtime = card("gfx942")
    launch = (0, _runtime.Geometry(256)), 1 << 24, b""
    with pytest.raises(OverflowError, match="4294967296 threads"):
        _runtime.RUNTIME.enqueue(_runtime.gpu_of(fw, Device("cpu", 0)), 0, [launch])
    assert not runtime.launches


def test_pytorch_names_the_target(monkeypatch):
    torch = pytest.importorskip("torch")
    properties = SimpleNamespace(name="BW", gcnArchName="gfx938:sramecc+:xnack-", multi_processor_count=72)
    monkeypatch.setattr(torch.cuda, "get_device_properties", {2: properties}.get)
    assert _targets.card_of(framework_named("torch"), Device("cuda", 2)) == ("gfx938", 72)


@pytest.fixture
def paddle_card(monkeypatch):
    paddle = pytest.importorskip("paddle")
    monkeypatch.delenv("MOE_HAL_HIP_TARGET", raising=False)

    def card_named(name):
        properties = SimpleNamespace(name=name, multi_processor_count=64)
        monkeypatch.setattr(paddle.device.cuda, "get_device_properties", {1: properties}.get)
        return _targets.card_of(framework_named("paddle"), Device("gpu", 1))

    return card_named


def test_under_paddle_the_cards_name_gives_the_target(paddle_card):
    targets = {
        "Z100L": "gfx906",
        "K100": "gfx926",
        "K100_AI": "gfx928",
        "BW1000": "gfx936",
        "BW1101": "gfx938",
        "AMD Instinct MI50/MI60": "gfx906",
        "AMD Instinct MI250X": "gfx90a",
        "AMD Instinct MI325X": "gfx942",
    }
    assert {name: paddle_card(name).target for name in targets} == targets


def test_under_paddle_an_unknown_card_needs_its_target_stated(paddle_card, monkeypatch):
    with pytest.raises(KernelUnavailable, match="'BW9000' is not known; set MOE_HAL_HIP_TARGET"):
        paddle_card("BW9000")
    monkeypatch.setenv("MOE_HAL_HIP_TARGET", "gfx936")
    assert paddle_card("BW9000") == ("gfx936", 64)


@pytest.mark.parametrize(
    ("runtime", "hiprtc"),
    [
        ("site packages/torch/lib/libamdhip64.so", "site packages/torch/lib/libhiprtc.so"),
        ("dtk/hip/lib/libgalaxyhip.so.5.2", "dtk/lib/libhiprtc.so"),
        ("a/b/c/libamdhip64.so.6", "other/lib/libhiprtc.so.6"),
    ],
)
def test_hiprtc_comes_from_the_frameworks_own_toolkit_if_that_has_one(monkeypatch, tmp_path, runtime, hiprtc):
    for name in (runtime, hiprtc, "other/lib/libhiprtc.so.6"):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).touch()
    (tmp_path / "maps").write_text(f"7f00-7f10 r-xp 00000000 08:02 42    {tmp_path / runtime}\n")
    monkeypatch.setattr(_libraries, "_MAPS", tmp_path / "maps")
    monkeypatch.setenv("ROCM_PATH", str(tmp_path / "other"))
    assert _libraries.path_of("hiprtc") == (tmp_path / hiprtc).resolve()
    with pytest.raises(KernelUnavailable, match=r"libamd_comgr\.so is not beside .* set ROCM_PATH"):
        _libraries.path_of("amd_comgr")
