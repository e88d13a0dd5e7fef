"""The `target` fixture, which runs a test on each framework and device present, and what else all tests share."""

import difflib
import functools
import os
from pathlib import Path

import pytest

from moe_hal.testing import Target, targets

GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"


@functools.cache
def chosen_targets(config):
    return targets(config.getoption("platform"), config.getoption("framework"))


def pytest_generate_tests(metafunc):
    marks = metafunc.definition.iter_markers("parametrize")
    if "target" in metafunc.fixturenames and not any("target" in str(mark.args[0]) for mark in marks):
        metafunc.parametrize("target", chosen_targets(metafunc.config), ids=str)


@pytest.fixture(params=[None, "fp8_block", "int8"])
def quantization(request, target):
    if request.param == "fp8_block" and not target.fw.has_dtype("float8_e4m3fn"):
        pytest.skip("needs FP8 tensors")
    return request.param


@pytest.fixture
def expected_support(request):
    """Compares what some backends' kernels decline on a target with the file expected_support/<name>.txt."""
    from support_survey import survey

    def check(name, target, *backends):
        if not target.fw.has_dtype("float8_e4m3fn"):
            pytest.skip("the files are for frameworks that have FP8 tensors")
        path, found = Path(__file__).with_name("expected_support") / f"{name}.txt", survey(target, backends)
        if request.config.getoption("update_support"):
            path.write_text(found)
        if diff := "".join(difflib.unified_diff(path.read_text().splitlines(True), found.splitlines(True), path.name)):
            pytest.fail(f"{diff}If that is meant, run: pytest -k expected_support --update-support", pytrace=False)

    return check


def platform_used_by(item):
    if item.get_closest_marker("cuda"):
        return "cuda"
    values = item.callspec.params.values() if hasattr(item, "callspec") else ()
    return next((value.platform for value in values if isinstance(value, Target)), "cpu")


def pytest_collection_modifyitems(config, items):
    if platform := config.getoption("platform"):
        config.hook.pytest_deselected(items=[item for item in items if platform_used_by(item) != platform])
        items[:] = [item for item in items if platform_used_by(item) == platform]


@functools.cache
def why_no_downloads():
    try:
        import huggingface_hub

        if not isinstance(huggingface_hub.try_to_load_from_cache(GRANITE, "config.json"), str):
            huggingface_hub.get_hf_file_metadata(huggingface_hub.hf_hub_url(GRANITE, "config.json"), timeout=5)
    except Exception as error:
        return f"needs the Hugging Face hub or its cache ({type(error).__name__})"
    return None


def pytest_runtest_setup(item):
    if item.get_closest_marker("cuda") and not any(t.platform == "cuda" for t in chosen_targets(item.config)):
        pytest.skip("needs an NVIDIA GPU")
    # nox sets CI too. There the test makes its download, and fails with the hub's own error.
    if item.get_closest_marker("download") and os.environ.get("CI") != "true" and (reason := why_no_downloads()):
        pytest.skip(reason)
