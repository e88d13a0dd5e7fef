"""Runs Granite on real text. As a script, it saves the sample that test_granite_sample.py reads:

python platform_tests/models/granite.py sample.safetensors
"""

import argparse
from pathlib import Path

import safetensors.torch
import torch
import transformers

NAME = "ibm-granite/granite-3.1-1b-a400m-instruct"
TEXT = Path(__file__).parents[2] / "LICENSE"


def load(dtype, experts_implementation="eager"):
    model = transformers.AutoModelForCausalLM.from_pretrained(
        NAME, dtype=dtype, experts_implementation=experts_implementation
    )
    return model.eval().requires_grad_(False)


def real_tokens(count):
    text = " ".join(TEXT.read_text().split())
    return transformers.AutoTokenizer.from_pretrained(NAME)(text, return_tensors="pt").input_ids[:, :count]


def moe_inputs(model, tokens):
    """What each layer's MoE block is given, as a list of [T,H]."""
    inputs = []
    hooks = [
        layer.block_sparse_moe.register_forward_pre_hook(lambda block, args: inputs.append(args[0][0].clone()))
        for layer in model.model.layers
    ]
    model.model(tokens)
    for hook in hooks:
        hook.remove()
    return inputs


def main():
    parser = argparse.ArgumentParser(description="Save one layer's router, busiest experts and real inputs.")
    parser.add_argument("path", type=Path)
    parser.add_argument("--layer", type=int, default=12)
    parser.add_argument("--experts", type=int, default=12, help="each takes 3 MiB")
    parser.add_argument("--tokens", type=int, default=384)
    args = parser.parse_args()

    model = load(torch.bfloat16)
    del model.model.layers[args.layer + 1 :]
    x, block = moe_inputs(model, real_tokens(args.tokens))[-1], model.model.layers[-1].block_sparse_moe
    chosen = (x.float() @ block.router.weight.float().T).topk(model.config.num_experts_per_tok).indices
    kept = chosen.flatten().bincount().topk(args.experts).indices
    sample = {"x": x, "router_weight": block.router.weight, "expert_ids": kept}
    sample |= {"gate_up": block.experts.gate_up_proj[kept], "down": block.experts.down_proj[kept]}
    args.path.parent.mkdir(parents=True, exist_ok=True)
    safetensors.torch.save_file({name: tensor.clone() for name, tensor in sample.items()}, args.path)


if __name__ == "__main__":
    main()
