"""Every kernel goes through the real hiprtc, for three generations of card. `nox -s hiprtc` runs this."""

import itertools
import re

import pytest
from kernel_variants import FORMATS, blank, blank_batch, blank_weights

import moe_hal as mh
from moe_hal._cli._shapes import SHAPES
from moe_hal._formats import FORMATS as WEIGHT_FORMATS
from moe_hal.backends._gpu.program import sources
from moe_hal.backends.hip import _hiprtc, _libraries, _runtime
from moe_hal.plugin import KernelUnavailable, cached_build

TARGETS = ("gfx906", "gfx90a", "gfx942")
identity = _hiprtc.identity  # which the stand-in replaces


def facts_of(code, key):
    """For each kernel, from the code object's metadata, which is MessagePack."""
    found = re.findall(re.escape(f".{key}").encode() + rb"([\x00-\x7f]|\xcc.|\xcd..|\xce....)", code, re.DOTALL)
    return {int.from_bytes(number[1:] or number, "big") for number in found}


def assert_compiles_cleanly(target, launches):
    assert launches
    for program in {launch.program for launch in launches}:
        main, files = program.main(), program.files("hip")
        key = [identity(), target, main, *files.values()]
        code = cached_build("hiprtc", key, lambda m=main, f=files: _hiprtc.compile_source(target, m, f))
        context = f"{program.source} with {dict(program.constants)}"
        assert f"amdgcn-amd-amdhsa--{target}".encode() in code, context
        assert facts_of(code, "wavefront_size") == {64}, context
        assert facts_of(code, "vgpr_spill_count") == facts_of(code, "private_segment_fixed_size") == {0}, context
        assert max(facts_of(code, "group_segment_fixed_size")) <= 64 << 10, context
        for launch in (launch for launch in launches if launch.program == program):
            assert f"{launch.entry}.kd".encode() in code, context
            assert facts_of(code, "max_flat_workgroup_size") == {launch.threads} and launch.threads % 64 == 0, context
            assert len(launch.argument) in facts_of(code, "size"), context


def launch_every_kernel(fw, has_matrix_cores):
    shape = SHAPES["granite"]
    x, (weights, ids) = blank_batch(fw, shape, "bf16", 2000)  # enough slots to be counted in a launch of their own
    logits = fw.zeros((5, 256), "float32", x)
    mh.route(logits, mh.RouterConfig(8, "sigmoid", 8, 4), bias=logits[0], backend="hip")
    mh.permute(x, ids, shape.experts, backend="hip")
    mh.swiglu(x, activation="gelu", backend="hip")
    mh.unpermute(x, ids, weights, backend="hip")
    counts, fp8 = blank(fw, "int32", shape.experts), blank_weights(fw, shape, "fp8")
    mh.masked_experts(blank(fw, "bfloat16", shape.experts, 4, shape.hidden), counts, fp8, backend="hip")
    dense = blank_weights(fw, shape, "bf16")
    mh.experts(*blank_batch(fw, shape, "bf16", 1), dense, backend="hip:gemv")
    offsets = blank(fw, "int32", shape.experts + 1)
    for kernel in ("simt", "matrix")[: 1 + has_matrix_cores]:
        mh.grouped_gemm(x, dense.gate_up, offsets, backend=f"hip:{kernel}")


@pytest.mark.parametrize("target", TARGETS)
def test_every_kernel_compiles(card, fw, target):
    launches = card(target).launched_by(launch_every_kernel, fw, target != "gfx906")
    assert_compiles_cleanly(target, launches)
    written = {
        f"{name}:{entry}"
        for name, text in sources("hip").items()
        for entry in re.findall(r"__global__[^{;]*?void\s+(\w+)\(", text)
    }
    # Only NVIDIA's GEMMs want their input reordered.
    unused = {"reorder.cu:reorder", *(["gemm_matrix.cu:gemm"] if target == "gfx906" else [])}
    assert set(map(str, launches)) == written - unused


def _layers():
    """Each kernel meets each format at its widest tile. Targets, real models and layouts take turns."""
    models = itertools.cycle(name for name, shape in SHAPES.items() if shape.hidden % 128 == 0)
    for kernel, tokens, targets in ("gemv", 1, TARGETS), ("matrix", 256, TARGETS[1:]), ("simt", 256, TARGETS):
        formats = [name for name in FORMATS if (kernel, name) != ("matrix", "fp32")]
        for turn, (format, target) in enumerate(zip(formats, itertools.cycle(targets))):
            by_columns = kernel != "gemv" and turn % 3 == 1 and "in_out" in WEIGHT_FORMATS[FORMATS[format].name].layouts
            yield target, kernel, tokens, next(models), format, "in_out" if by_columns else "out_in"


@pytest.mark.parametrize(("target", "kernel", "tokens", "model", "format", "layout"), list(_layers()))
def test_real_models_products_do_not_spill(card, fw, target, kernel, tokens, model, format, layout):
    runtime, shape = card(target), SHAPES[model]._replace(experts=SHAPES[model].top_k)  # which spares memory
    weights = blank_weights(fw, shape, format, layout, biases=True)
    launches = runtime.launched_by(
        mh.experts, *blank_batch(fw, shape, format, tokens), weights, backend=f"hip:{kernel}"
    )
    assert_compiles_cleanly(target, [launch for launch in launches if launch.entry in ("gemm", "gemv")])


def test_the_widest_router_and_sort_do_not_spill(card, fw):
    runtime, logits = card("gfx906"), fw.zeros((5, 1024), "float32", blank(fw, "float32", 1))
    config = mh.RouterConfig(32, "sigmoid", 32, 5)
    assert_compiles_cleanly("gfx906", runtime.launched_by(mh.route, logits, config, backend="hip"))
    ids = blank(fw, "int64", 5, 4)
    assert_compiles_cleanly("gfx906", runtime.launched_by(mh.permute, logits, ids, 1024, backend="hip"))


@pytest.mark.parametrize("target", ["gfx928", "gfx90a:xnack-", ""])
def test_a_target_that_hiprtc_does_not_know_never_reaches_it(target):
    with pytest.raises(KernelUnavailable, match=f"does not know {target}; a DCU needs DTK"):
        _hiprtc.compile_source(target, "", {})


def test_the_compilers_complaint_is_passed_on():
    with pytest.raises(KernelUnavailable, match=r"could not compile it[\s\S]*no_such_type"):
        _hiprtc.compile_source("gfx906", '#include "a.h"', {"a.h": "no_such_type x;"})


def test_the_real_runtime_is_found_once_it_is_loaded_and_has_every_call():
    path = _libraries.path_of("amdhip64")
    _libraries.open_library(_runtime.ffi, path)  # as a framework would
    assert _libraries.loaded_runtime() == path
    hip = _runtime.library.__wrapped__()
    assert len(dir(hip)) == 7 and all(getattr(hip, name) for name in dir(hip))
