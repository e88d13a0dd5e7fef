"""Two backends that were written against the release, 314f0b9, still serve what they did, and nothing newer."""

import importlib

import numpy as np
import pytest

import moe_hal as mh
from moe_hal._contract.config import _PARAMETERS
from moe_hal._dispatch.dispatcher import DISPATCHER
from moe_hal.plugin import FORMATS, SCORINGS
from moe_hal.testing import (
    Target,
    assert_close,
    assert_routing,
    conformance,
    random_routing,
    random_weights,
    reference,
    tolerance,
)

pytestmark = pytest.mark.filterwarnings("error::moe_hal.FallbackWarning")

RELEASED_FORMATS = ("dense", "fp8_block", "int8")
RELEASED_ACTIVATIONS = ("silu", "gelu", "gelu_tanh", "clamped_silu")
RELEASED_SCORINGS = ("softmax", "sigmoid")

X = np.random.default_rng(0).standard_normal((32, 128), np.float32)
ROUTING, OFFSETS = random_routing(32, 4, 2), np.int32([0, 9, 9, 20, 32])


@pytest.fixture
def install(monkeypatch, tmp_path):
    """Installs one of the backends as a package's entry point would."""

    def install(name):
        metadata = tmp_path / f"{name}-1.0.dist-info"
        metadata.mkdir()
        (metadata / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {name}\nVersion: 1.0\n")
        (metadata / "entry_points.txt").write_text(f"[moe_hal.backends]\n{name} = released_{name}\n")
        monkeypatch.syspath_prepend(tmp_path)
        monkeypatch.setenv("ACME_SIMULATOR", "1")
        DISPATCHER.reset()

    yield install
    DISPATCHER.reset()


def backend_of(op, *args, **options):
    return mh.explain(op, *args, **options).backend


@pytest.mark.parametrize(
    ("backend", "op"),
    [
        ("acme", "swiglu"),
        *(("trusting", op) for op in ("route", "grouped_gemm", "swiglu")),
        pytest.param("trusting", "experts", marks=pytest.mark.full),
    ],
)
def test_conformance(install, backend, op):
    install(backend)
    results = [conformance.run(case, Target("numpy"), backend) for case in conformance.cases(op) if not case.large]
    assert [str(result) for result in results if result.status == "fail"] == []
    assert any(result.status == "pass" for result in results)


@pytest.mark.parametrize("format", FORMATS)
def test_it_gets_the_released_formats_alone(install, format):
    install("trusting")
    w = random_weights(4, 128, 128, quantization=None if format == "dense" else format)
    assert w.linears[1].format.name == format
    assert (backend_of(mh.experts, X, ROUTING, w) == "trusting") == (format in RELEASED_FORMATS)
    assert_close(mh.experts(X, ROUTING, w), reference.experts(X, ROUTING, w), tolerance("float32", w.quantization))

    parts = w.linears[1].tensors()
    args, options = (X, parts.pop("data"), OFFSETS), {**parts, "format": w.format}
    assert (backend_of(mh.grouped_gemm, *args, **options) == "trusting") == (format in RELEASED_FORMATS)
    y, expected = mh.grouped_gemm(*args, **options), reference.grouped_gemm(*args, **options)
    assert_close(y, expected, tolerance("float32", w.quantization))


@pytest.mark.parametrize("kind", _PARAMETERS)
def test_it_gets_the_released_activations_alone(install, kind):
    install("trusting")
    activation = mh.Activation(kind, **dict.fromkeys(_PARAMETERS[kind], 1.0))
    w = random_weights(4, 128, 16, activation=activation)
    assert (backend_of(mh.experts, X, ROUTING, w) == "trusting") == (kind in RELEASED_ACTIVATIONS)
    assert_close(mh.experts(X, ROUTING, w), reference.experts(X, ROUTING, w))
    assert (backend_of(mh.swiglu, X, activation=activation) == "trusting") == (kind in RELEASED_ACTIVATIONS)
    assert_close(mh.swiglu(X, activation=activation), reference.swiglu(X, activation=activation))


@pytest.mark.parametrize("scoring", SCORINGS)
def test_it_gets_the_released_scorings_alone(install, scoring):
    install("trusting")
    config = mh.RouterConfig(2, scoring)
    assert (backend_of(mh.route, X, config) == "trusting") == (scoring in RELEASED_SCORINGS)
    assert_routing(mh.route(X, config), X, config)


def test_the_guides_example_serves_its_one_op_after_the_first_use_check(install):
    install("acme")
    assert mh.platform_of(X).name == backend_of(mh.swiglu, X) == "acme"
    assert mh.explain(mh.swiglu, X, activation="gelu").rejected["acme:simulated"] == "it computes silu, not gelu"
    for format in FORMATS:  # the composites multiply, and call its kernel in between
        w = random_weights(4, 128, 128, quantization=None if format == "dense" else format)
        assert_close(mh.experts(X, ROUTING, w), reference.experts(X, ROUTING, w), tolerance("float32", w.quantization))


def test_a_layer_that_forces_it_runs_its_route_and_experts(install, monkeypatch):
    install("trusting")
    trusting, served = importlib.import_module("released_trusting"), []
    for run in (trusting.route, trusting.experts):
        monkeypatch.setattr(trusting, run.__name__, lambda call, run=run: served.append(run.__name__) or run(call))
    parts, shared = (X[:4] / 8, mh.RouterConfig(2), random_weights(4, 128, 16)), random_weights(1, 128, 8)
    layer = mh.MoELayer(*parts, shared=shared, backend="trusting")
    assert_close(layer(X), reference.layer(X, *parts, shared=shared))
    assert served == ["route", "experts", "experts"]

    layer.batch_invariant = True
    assert_routing(layer.route(X), reference.router_logits(X, parts[0]), parts[1])
    assert served[3:] == ["route"] * len(X)
    with pytest.raises(mh.UnsupportedError, match="backend 'trusting' cannot serve this experts call"):
        layer(X)
