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
FORMATS = {
    "`int8`": ("int8", {}),
    "`int8`, groups of 128": ("int8", {"group_size": 128}),
    "`fp8_block`": ("fp8_block", {}),
    "`fp8_block`, power of two": ("fp8_block", {"power_of_two_scales": True}),
    "`fp8_channel`": ("fp8_channel", {}),
    "`fp8_tensor`": ("fp8_tensor", {}),
    "`int4`, groups of 32": ("int4", {"group_size": 32}),
    "`int4`, groups of 32, zero points": ("int4", {"group_size": 32, "zero_point": True}),
    "`int4`, groups of 128": ("int4", {"group_size": 128}),
    "`int4`, groups of 128, zero points": ("int4", {"group_size": 128, "zero_point": True}),
    "`int4`, whole channels": ("int4", {"group_size": None}),
    "`mxfp4`": ("mxfp4", {}),
    "`nvfp4`": ("nvfp4", {}),
}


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
    for name, (format, options) in FORMATS.items():
        quantized = weights.quantize(format, **options)
        y = mh.experts(x, (routing_weights, ids), quantized, backend=backend)
        by_token = relative_error(y, expected, dim=1)
        of_weights = relative_error(quantized.dequantize().down, weights.down)
        yield name, 100 * torch.stack([of_weights, relative_error(y, expected), by_token.median(), by_token.max()])


def table(layers, errors):
    """In Markdown, as the docs have it. `errors` has a tensor [layers, 4] for each format."""
    rows = [["Format", *(f"Layer {layer}" for layer in layers), "Worst token", "Weights"], ["---"] * (len(layers) + 3)]
    for name, figures in errors.items():
        of_weights, outputs, medians, worst = figures.T
        cells = [f"{output:.1f} / {median:.1f}" for output, median in zip(outputs, medians, strict=True)]
        rows.append([name, *cells, f"{worst.max():.1f}", f"{of_weights.max():.1f}"])
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokens", type=int, default=512)
    parser.add_argument("--layers", type=int, nargs="+", default=[0, 4, 8, 12, 16, 20, 23])
    parser.add_argument("--backend", default="composite")
    args = parser.parse_args()

    torch.set_grad_enabled(False)
    model = AutoModelForCausalLM.from_pretrained(GRANITE, dtype=torch.bfloat16, experts_implementation="eager").model
    inputs = record_inputs(model, args.tokens)
    by_layer = [
        dict(layer_errors(model.layers[index].block_sparse_moe.experts, *inputs[index], args.backend))
        for index in args.layers
    ]
    print(f"Relative L2 error against bf16 on {len(inputs[0][0])} tokens, in percent: whole output / median token\n")
    print(table(args.layers, {name: torch.stack([errors[name] for errors in by_layer]) for name in FORMATS}))


if __name__ == "__main__":
    main()
