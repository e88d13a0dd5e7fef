"""Every kernel that the host code can choose goes through NVRTC, for each family of cards. No GPU is needed."""

import re

import pytest
from kernel_variants import HOPPER_OPS, MODEL_LAYERS, OTHER_OPS, PAIRWISE_LAYERS, blank_batch, blank_weights
from stand_in_driver import CARDS

import moe_hal as mh
from moe_hal._cli._shapes import Shape
from moe_hal._kit.cache import cached_build
from moe_hal.backends._gpu.program import binary_of, sources
from moe_hal.backends.cuda import _nvrtc
from moe_hal.backends.cuda._driver import RUNTIME
from moe_hal.plugin import KernelUnavailable

OPS = OTHER_OPS | HOPPER_OPS
OPS_ON_CARDS = [(80, name) for name in OTHER_OPS] + [(90, name) for name in OPS]
OPS_ON_CARDS += [(capability, name) for capability in (100, 120) for name in ("noaux_tc", "permute", "swiglu")]


def ptxas_report(variant, nvrtc_version):
    """The compiler's whole log, and its part on this variant's entry. Workers share it through the kernel cache."""
    program, architecture = variant.program, variant.architecture
    main, files = program.main(), program.files("cuda")
    key = [nvrtc_version, architecture, main, *files.values()]
    # Beside a driver NVRTC has a cache of its own, and a hit there prints no report.
    options = ["-Xptxas=-v", *(["--no-cache"] if int(nvrtc_version.split(".")[0]) >= 13 else [])]
    log = cached_build(
        "ptxas-report", key, lambda: _nvrtc.compile_source(architecture, main, files, *options)[1].encode()
    ).decode()
    (own,) = [part for part in log.split("Compiling entry function ") if part.startswith(f"'{variant.entry}'")]
    return log, own


def assert_compiles_cleanly(variants, driver, nvrtc_version, may_spill=True):
    assert variants
    for variant in variants:
        log, own = ptxas_report(variant, nvrtc_version)
        context = f"{variant} with {dict(variant.program.constants)}\n{log}"
        # C75xx: ptxas serialised the wgmma instructions or ignored setmaxnreg. Both cost much speed and no accuracy.
        assert not re.search(r"C75\d\d", log), context
        static_bytes = sum(map(int, re.findall(r"(\d+) bytes smem", own)))
        # What is compiled for sm_80 must also fit the cards of that family that have the least.
        limit = min(driver.shared_bytes, CARDS[89 if driver.capability == 80 else driver.capability][2])
        assert static_bytes + variant.dynamic_shared_bytes <= limit, context
        assert may_spill or set(re.findall(r"(\d+) bytes spill", own)) == {"0"}, context


def every_fifth_is_quick(layers):
    return [pytest.param(layer, marks=[pytest.mark.full] if index % 5 else []) for index, layer in enumerate(layers)]


@pytest.mark.parametrize("layer", every_fifth_is_quick(PAIRWISE_LAYERS), ids=str)
def test_expert_kernels_compile(nvrtc_version, card, fw, layer):
    driver = card(layer.capability)
    assert_compiles_cleanly(layer.variants(driver, fw), driver, nvrtc_version)


@pytest.mark.parametrize("layer", every_fifth_is_quick(MODEL_LAYERS), ids=str)
def test_real_models_kernels_do_not_spill(nvrtc_version, card, fw, layer):
    driver = card(layer.capability)
    assert_compiles_cleanly(layer.variants(driver, fw), driver, nvrtc_version, may_spill=False)


@pytest.mark.parametrize(("capability", "name"), OPS_ON_CARDS)
def test_routers_and_primitives_compile(nvrtc_version, card, fw, capability, name):
    driver = card(capability)
    variants = driver.launched_by(OPS[name], fw)
    assert_compiles_cleanly(variants, driver, nvrtc_version, may_spill="grouped_gemm" in name)


@pytest.mark.parametrize("capability", [80, 90])
def test_the_compile_tests_reach_every_kernel(card, fw, capability):
    driver = card(capability)
    layers = [layer.variants(driver, fw) for layer in PAIRWISE_LAYERS if layer.capability == capability]
    others = [driver.launched_by(OPS[name], fw) for used, name in OPS_ON_CARDS if used == capability]
    reached = set().union(*layers, *others)

    written = set()
    for name, text in sources("cuda").items():
        if name.endswith(".cu"):
            entries = re.findall(r"__global__[^{;]*?void\s+(\w+)\(", text)
            assert entries, name
            written |= {f"{name}:{entry}" for entry in entries}
    hopper_only = {entry for entry in written if entry.startswith("sm90_")}
    assert set(map(str, reached)) == (written if capability == 90 else written - hopper_only)
    assert {variant.architecture for variant in reached} == {"sm_90a" if capability == 90 else "sm_80"}


@pytest.mark.parametrize(
    ("sm_count", "shape"),
    [(170, Shape(128, 8, 2048, 96)), (48, Shape(256, 8, 7168, 256)), (170, Shape(1, 1, 5120, 1024))],
)
def test_one_token_in_out_fits_sm_120(nvrtc_version, card, fw, sm_count, shape):
    driver, weights = card(120, sm_count), blank_weights(fw, shape, "bf16", "in_out")
    variants = driver.launched_by(mh.experts, *blank_batch(fw, shape, "bf16", 1), weights, backend="cuda:gemv")
    assert_compiles_cleanly(variants, driver, nvrtc_version)
    for program, architecture, *_ in variants:
        assert b"__cuda_syscall" not in binary_of(RUNTIME, program, architecture)


def test_a_card_that_nvrtc_does_not_know_is_named(nvrtc_version):
    with pytest.raises(KernelUnavailable, match=r"NVRTC \S+ does not know sm_990; upgrade it"):
        _nvrtc.compile_source("sm_990", "", {})
