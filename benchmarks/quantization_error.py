"""Measure each quantised format against bf16, on granite's own weights, hidden states and routing.

Needs a download (2.5 GB), PyTorch and transformers. The text is a chapter of the Python language reference,
which every interpreter ships.
"""

import argparse
import functools
from pydoc_data.topics import topics

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import moe_hal as mh

GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"
FORMATS = {"int8": ("int8", False), "fp8_block": ("fp8_block", False), "fp8_block, power of two": ("fp8_block", True)}


def record_inputs(model, tokens):
    """The (x, ids, routing weights) that each layer's experts receive."""
    text = AutoTokenizer.from_pretrained(GRANITE)(topics["assignment"], return_tensors="pt").input_ids
    inputs = []
    for layer in model.layers:
        layer.block_sparse_moe.experts.register_forward_pre_hook(lambda _, arguments: inputs.append(arguments))
    model(text[:, :tokens])
    return inputs


def relative_error(actual, expected, dim=None):
    norm = functools.partial(torch.linalg.vector_norm, dim=dim)
    return norm(actual.double() - expected.double()) / norm(expected.double())


def layer_errors(module, x, ids, routing_weights, backend):
    """For each format: the error of the weights, of the whole output, and of the median and the worst token."""
    weights = mh.ExpertWeights(module.gate_up_proj, module.down_proj)
    expected = mh.experts(x, (routing_weights, ids), weights, backend=backend)
    for name, (scheme, power_of_two) in FORMATS.items():
        quantized = weights.quantize(scheme, power_of_two_scales=power_of_two)
        y = mh.experts(x, (routing_weights, ids), quantized, backend=backend)
        by_token = relative_error(y, expected, dim=1)
        of_weights = relative_error(quantized.dequantize().down, weights.down)
        yield name, (of_weights, relative_error(y, expected), by_token.median(), by_token.max())


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokens", type=int, default=512)
    parser.add_argument("--layers", type=int, nargs="+", default=[0, 4, 8, 12, 16, 20, 23])
    parser.add_argument("--backend", default="composite")
    args = parser.parse_args()

    torch.set_grad_enabled(False)
    model = AutoModelForCausalLM.from_pretrained(GRANITE, dtype=torch.bfloat16, experts_implementation="eager").model
    inputs = record_inputs(model, args.tokens)
    print(f"Relative L2 error against bf16, in percent, on {len(inputs[0][0])} tokens")
    print(f"{'layer':>5}  {'format':24} {'down weights':>12} {'output':>12} {'median token':>12} {'worst token':>12}")
    for index in args.layers:
        for name, errors in layer_errors(model.layers[index].block_sparse_moe.experts, *inputs[index], args.backend):
            print(f"{index:5}  {name:24}", *(f"{100 * error:12.2f}" for error in errors), flush=True)


if __name__ == "__main__":
    main()
