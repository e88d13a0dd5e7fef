"""State dicts and graphs that the release, 314f0b9, saved still open whole and give what they gave then."""

import re

import numpy as np
import pytest
from make_artifacts import FOLDER, LAYERS, module

from moe_hal.testing import Target, assert_close, tolerance

RELEASED_OPS = {"route", "permute", "grouped_gemm", "swiglu", "unpermute", "experts", "logits"}


@pytest.fixture(scope="module")
def stored():
    with np.load(FOLDER / "results.npz") as results:
        return dict(results)


@pytest.mark.parametrize("framework", ["torch", "paddle"])
@pytest.mark.parametrize(("quantization", "dtype"), LAYERS.items())
def test_state_dict(stored, framework, quantization, dtype):
    library, target = pytest.importorskip(framework), Target(framework)
    if quantization == "fp8_block" and not target.fw.has_dtype("float8_e4m3fn"):
        pytest.skip("needs FP8 tensors")
    name = f"{quantization or 'dense'}.{'pt' if framework == 'torch' else 'pdparams'}"
    layer, x = module(target, quantization, seed=100), target.tensor(stored["x"], dtype)
    with pytest.raises(AssertionError):
        assert_close(layer(x), stored[name], tolerance(dtype, quantization))

    load = layer.load_state_dict if framework == "torch" else layer.set_state_dict
    missing, unexpected = load(library.load(str(FOLDER / name)))
    assert (missing, unexpected) == ([], [])
    assert_close(layer(x), stored[name], tolerance(dtype, quantization))


@pytest.mark.filterwarnings("ignore:`torch.jit")
@pytest.mark.parametrize("name", ["traced.pt", "exported.pt2"])
def test_saved_torch_graph(stored, name):
    torch = pytest.importorskip("torch")
    import moe_hal.nn.torch  # noqa: F401  (registers the ops)

    if name == "traced.pt":
        model = torch.jit.load(FOLDER / name)
        code = str(model.inlined_graph)
    elif torch.__version__ >= "2.13":
        model = torch.export.load(FOLDER / name).module()
        code = model.code
    else:
        pytest.skip("PyTorch 2.13 wrote it, and torch.export does not promise that an older one can read it")
    assert set(re.findall(r"moe_hal(?:::|\.)(\w+)(?:\.default)?\(", code)) == RELEASED_OPS
    results = model(torch.from_numpy(stored["x"]))
    for index, (y, quantization) in enumerate(zip(results, ("int8", "int8", "int8", "fp8_block"), strict=True)):
        assert_close(y, stored[f"graph {index}"], tolerance("float32", quantization))
