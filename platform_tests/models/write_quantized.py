"""Has llm-compressor, auto-round, ModelOpt and torchao quantise a one-layer model, on the CPU, and keeps its MoE block.

The tools pin their own transformers, so give them an environment of their own:

    pip install llmcompressor==0.15.0 auto-round==0.16.1 nvidia-modelopt==0.49.0 torchao==0.18.0 torch==2.13.0
    python platform_tests/models/write_quantized.py platform_tests/models/quantized

That rewrites the folders in the repository. With `--size large` it writes more recipes, at the tools' own group sizes,
and test_quantized_checkpoints.py reads them from the folder that MOE_HAL_QUANTIZED_CHECKPOINTS names.
"""

import argparse
import copy
import json
import shutil
import tempfile
from functools import partial
from pathlib import Path

import datasets
import modelopt.torch.quantization as mtq
import tokenizers
import torch
import transformers
from auto_round import AutoRound
from compressed_tensors.quantization import preset_name_to_scheme
from llmcompressor import model_free_ptq, oneshot
from llmcompressor.modifiers.quantization import QuantizationModifier
from modelopt.torch.export import export_hf_checkpoint
from quantized_source import BLOCK, SIZES, source_tensor
from safetensors.torch import load_file, save_file
from torchao.prototype.mx_formats.mx_tensor import to_mx

VOCABULARY = 64
TOKENS = torch.randint(VOCABULARY, (2, 32), generator=torch.Generator().manual_seed(0))
NOT_EXPERTS = ["lm_head", "re:.*embed_tokens", "re:.*self_attn.*", "re:.*shared_expert_gate$"]
ROUTER, SHARED = r"re:.*mlp\.gate$", r"re:.*shared_expert\..*"


def write_source(folder, size, model_type):
    widths = dict.fromkeys(["moe_intermediate_size", "shared_expert_intermediate_size"], size.width)
    config = transformers.AutoConfig.for_model(
        model_type,
        **{"num_experts": size.experts, **widths} if model_type == "qwen2_moe" else {"num_local_experts": size.experts},
        hidden_size=size.hidden,
        intermediate_size=size.width,
        num_experts_per_tok=2,
        num_hidden_layers=1,
        num_attention_heads=2,
        num_key_value_heads=2,
        vocab_size=VOCABULARY,
    )
    torch.manual_seed(0)
    transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)
    tensors = load_file(folder / "model.safetensors")
    for name in (name for name in tensors if name.startswith(BLOCK)):
        tensors[name] = torch.tensor(source_tensor(name, tensors[name].shape).astype("float32")).bfloat16()
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    words = tokenizers.models.WordLevel({str(word): word for word in range(VOCABULARY)}, "0")
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizers.Tokenizer(words)).save_pretrained(folder)


def load(source):
    return transformers.AutoModelForCausalLM.from_pretrained(source, dtype=torch.bfloat16)


def scheme(preset, size, targets=("Linear",), **changes):
    """One of compressed-tensors' presets, with groups that fit the model."""
    chosen = preset_name_to_scheme(preset, list(targets))
    for key, value in (({"group_size": size.group} if chosen.weights.group_size == 128 else {}) | changes).items():
        setattr(chosen.weights, key, value)
    return chosen


def without_data(preset, source, out, size, ignore=(ROUTER,), **changes):
    model_free_ptq(source, out, scheme(preset, size, **changes), ignore=[*NOT_EXPERTS, *ignore], device="cpu")


def calibrated(presets, source, out, size):
    """`presets` maps each preset to its target."""
    groups = {f"group_{index}": scheme(name, size, [target]) for index, (name, target) in enumerate(presets.items())}
    model = oneshot(
        model=load(source),
        processor=transformers.AutoTokenizer.from_pretrained(source),
        recipe=QuantizationModifier(config_groups=groups, ignore=[*NOT_EXPERTS, ROUTER]),
        dataset=datasets.Dataset.from_dict({"input_ids": TOKENS, "attention_mask": torch.ones_like(TOKENS)}),
        num_calibration_samples=len(TOKENS),
        pipeline="basic",
    )
    model.save_pretrained(out, save_compressed=True)


def auto_round(form, source, out, size, **options):
    options = {"bits": 4, "group_size": size.group, "iters": 0, "disable_opt_rtn": True, "device_map": "cpu"} | options
    tokenizer = transformers.AutoTokenizer.from_pretrained(source)
    AutoRound(load(source), tokenizer, **options).quantize_and_save(str(out), format=form)


def modelopt(recipe, source, out, size):
    model = load(source)
    mtq.quantize(model, copy.deepcopy(getattr(mtq, recipe)), lambda model: model(TOKENS))
    export_hf_checkpoint(model, export_dir=out)


def gpt_oss_mxfp4(source, out, size):
    """torchao makes the codes. The names and the config are those of the published gpt-oss."""
    tensors = load_file(source / "model.safetensors")
    for name in (f"{BLOCK}experts.gate_up_proj", f"{BLOCK}experts.down_proj"):
        scales, codes = to_mx(tensors.pop(name).transpose(1, 2).contiguous(), torch.float4_e2m1fn_x2, 32)
        tensors[f"{name}_blocks"] = codes.view(torch.uint8).unflatten(2, (-1, 16))
        tensors[f"{name}_scales"] = scales.view(torch.uint8).reshape(*codes.shape[:2], -1)
    quantization = {"quant_method": "mxfp4", "modules_to_not_convert": ["model.layers.*.mlp.router", "lm_head"]}
    config = json.loads((source / "config.json").read_text()) | {"quantization_config": quantization}
    out.mkdir()
    (out / "config.json").write_text(json.dumps(config, indent=2))
    save_file(tensors, out / "model.safetensors")


KEPT = {
    "ct-w4a16-plain-shared": partial(without_data, "W4A16", ignore=(ROUTER, SHARED)),
    "ct-w4a16-asym-router": partial(without_data, "W4A16_ASYM", ignore=()),
    "ct-w8a16": partial(without_data, "W8A16"),
    "ct-w8a8": partial(without_data, "W8A8"),
    "ct-fp8-channel": partial(without_data, "FP8_DYNAMIC"),
    "ct-fp8-tensor": partial(calibrated, {"FP8": "Linear"}),
    "ct-mxfp4": partial(without_data, "MXFP4"),
    "ct-nvfp4-fp8-shared": partial(calibrated, {"NVFP4": r"re:.*\.experts\..*", "FP8_BLOCK": SHARED}),
    "gptq-asym": partial(auto_round, "auto_gptq", sym=False),
    "awq": partial(auto_round, "auto_awq", sym=False),
    "modelopt-fp8": partial(modelopt, "FP8_DEFAULT_CFG"),
    "modelopt-nvfp4": partial(modelopt, "NVFP4_DEFAULT_CFG"),
    "oss-mxfp4": gpt_oss_mxfp4,
}
MORE = {
    "ct-w4a16": partial(without_data, "W4A16"),
    "ct-w4a16-channel": partial(without_data, "W4A16_ASYM", strategy="channel", group_size=None),
    "ct-w4a8": partial(without_data, "W4A8"),
    "ct-w8a16-channel": partial(without_data, "W8A16", strategy="channel", group_size=None),
    "ct-fp8-block-router": partial(without_data, "FP8_BLOCK", ignore=()),
    "ct-mxfp4-a16": partial(without_data, "MXFP4A16"),
    "ct-nvfp4-a16-router": partial(without_data, "NVFP4A16", ignore=()),
    "gptq-sym": partial(auto_round, "auto_gptq"),
    "gptq-channel": partial(auto_round, "auto_gptq", group_size=-1),
    "gptq-int8": partial(auto_round, "auto_gptq", bits=8),
    "gptq-int8-shared": partial(auto_round, "auto_gptq", layer_config={f"{BLOCK}shared_expert.*_proj": {"bits": 8}}),
    "awq-sym": partial(auto_round, "auto_awq"),
    "modelopt-fp8-channel": partial(modelopt, "FP8_PER_CHANNEL_PER_TOKEN_CFG"),
    "modelopt-fp8-block": partial(modelopt, "FP8_2D_BLOCKWISE_WEIGHT_ONLY_CFG"),
    "modelopt-mxfp4": partial(modelopt, "MXFP4_DEFAULT_CFG"),
    "oss-modelopt-fp8": partial(modelopt, "FP8_DEFAULT_CFG"),
    "oss-modelopt-nvfp4": partial(modelopt, "NVFP4_DEFAULT_CFG"),
}


def keep_block(written, folder):
    """The tool's own configs, and its tensors of the MoE block."""
    written = next(written.rglob("config.json")).parent
    folder.mkdir(parents=True, exist_ok=True)
    for config in (*written.glob("config.json"), *written.glob("hf_quant_config.json")):
        shutil.copy(config, folder)
    tensors = {name: tensor for shard in written.glob("*.safetensors") for name, tensor in load_file(shard).items()}
    save_file({name: tensors[name] for name in tensors if name.startswith(BLOCK)}, folder / "model.safetensors")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--size", choices=SIZES, default="small")
    parser.add_argument("--only", nargs="+", choices=KEPT | MORE, metavar="RECIPE")
    args = parser.parse_args()

    size, recipes = SIZES[args.size], KEPT | MORE
    names = args.only or (KEPT if args.size == "small" else recipes)
    # auto-round patches transformers' classes in a way that breaks ModelOpt, so it goes last.
    for name in sorted(names, key=lambda name: name.startswith(("gptq", "awq"))):
        with tempfile.TemporaryDirectory() as scratch:
            source, written = Path(scratch, "source"), Path(scratch, "written")
            write_source(source, size, "gpt_oss" if name.startswith("oss") else "qwen2_moe")
            recipes[name](source, written, size)
            keep_block(written, args.folder / name)


if __name__ == "__main__":
    main()
