"""The real granite-3.1-1b-a400m-instruct, against transformers' own code."""

import copy
import functools

import pytest
from tiny_models import torch, transformers

import moe_hal as mh
from moe_hal.integrations.transformers import accelerate, register
from moe_hal.testing import assert_close, relative_error, targets

pytestmark = pytest.mark.download
granite = pytest.importorskip("granite")


@pytest.fixture(scope="module")
def model():
    register()
    return granite.load(torch.bfloat16)


@pytest.fixture(scope="module")
def inputs(model):
    model.set_experts_implementation("moe_hal")
    return granite.moe_inputs(model, granite.real_tokens(48))


@pytest.mark.parametrize(("index", "dtype"), [(0, "float32"), (12, "bfloat16"), (23, "float16")])
def test_layers_match_the_block_in_every_framework(model, inputs, index, dtype):
    x = inputs[index].to(getattr(torch, dtype))
    block = copy.deepcopy(model.model.layers[index].block_sparse_moe).to(x.dtype).float()
    block.experts.config._experts_implementation = "eager"
    expected = block(x.float()[None])[0]
    for target in targets(platform="cpu"):
        layer = mh.MoELayer.from_pretrained(granite.NAME, index, target.framework, "cpu", dtype)
        error = assert_close(layer(target.tensor(x.float().numpy(), dtype)), expected)
        print(f"layer {index}, {dtype}, {target}: {error:.2e}")


def logits_with_experts(model, tokens, ids_of):
    """The logits when each router takes its experts from `ids_of`, which is filled in where it has none."""

    def pin(router, args, result):
        logits, _, ids = result
        ids = ids_of.setdefault(router, ids)
        return logits, logits.gather(1, ids).softmax(-1).to(args[0].dtype), ids

    hooks = [layer.block_sparse_moe.router.register_forward_hook(pin) for layer in model.model.layers]
    logits = model(tokens).logits
    for hook in hooks:
        hook.remove()
    return logits


def test_whole_model(model):
    """One test, because it ends by converting the shared model to fp32."""
    prompt = transformers.AutoTokenizer.from_pretrained(granite.NAME)("A mixture of experts is", return_tensors="pt")
    # Rounding flips near-tied experts at random, and on a short text that swamps all other error. So every run
    # takes eager's experts. `benchmarks/whole_model.py granite --accuracy` lets them choose, on a long text.
    logits = functools.partial(logits_with_experts, model, granite.real_tokens(48), {})

    def generate():
        return model.generate(**prompt, max_new_tokens=12, do_sample=False).tolist()

    def run(implementation, call):
        model.set_experts_implementation(implementation)
        return call()

    eager, ours = run("eager", logits), run("moe_hal", logits)
    model.float()
    exact = run("eager", logits)
    print(f"bf16 logits from fp32's: ours {relative_error(ours, exact):.3e}, eager {relative_error(eager, exact):.3e}")
    assert relative_error(ours, exact) <= relative_error(eager, exact)
    expected = run("eager", generate)
    assert run("moe_hal", generate) == expected
    accelerate(model)
    assert generate() == expected
