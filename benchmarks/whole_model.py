"""Whole-model tokens per second in transformers, with moe_hal's experts beside the built-in ones.

    python benchmarks/whole_model.py granite                 # the real granite-3.1-1b-a400m, on the CPU
    python benchmarks/whole_model.py qwen3 --device cuda     # 4 random layers of Qwen3-30B-A3B's size
    python benchmarks/whole_model.py tiny                    # the same code on a toy model, as a quick check
    python benchmarks/whole_model.py granite --accuracy      # the logits' error against fp32, instead of speed
    python benchmarks/whole_model.py granite --memory        # `accelerate`, plain and in INT4: speed and peak memory

One model serves every implementation, and they take turns within each round, so that drift reaches all alike.
With `--memory`, each has a process of its own instead, since a process has only one peak.
The exit status is 1 unless moe_hal is the fastest at both prefill and decode.
"""

from __future__ import annotations

import argparse
import multiprocessing
import statistics
import sys
import time
from collections import defaultdict
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import torch
import transformers

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from moe_hal.integrations.transformers import accelerate, register

GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"
IMPLEMENTATIONS = ("eager", "grouped_mm", "moe_hal")
# The arguments of `accelerate`. None is the model as transformers loads it.
VARIANTS = {"transformers": None, "accelerate": {}, "accelerate, int4": {"quantization": "int4"}}
QWEN3_SIZES = {
    "qwen3": {
        "hidden_size": 2048,
        "moe_intermediate_size": 768,
        "num_experts": 128,
        "num_attention_heads": 32,
        "head_dim": 128,
        "vocab_size": 151936,
    },
    "tiny": {
        "hidden_size": 128,
        "moe_intermediate_size": 128,
        "num_experts": 16,
        "num_attention_heads": 4,
        "head_dim": 32,
        "vocab_size": 256,
    },
}


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", choices=["granite", *QWEN3_SIZES])
    parser.add_argument("--device", type=torch.device, default="cpu")
    parser.add_argument("--dtype", choices=["bfloat16", "float16", "float32"], default="bfloat16")
    parser.add_argument("--layers", type=int, default=4, help="of a random model")
    parser.add_argument("--batch", type=int, default=1)
    parser.add_argument("--prompt", type=int, help="tokens per sequence; default: 128 on a CPU, else 4096")
    parser.add_argument("--steps", type=int, default=8, help="decode steps per round")
    parser.add_argument("--rounds", type=int, default=5)
    mode = parser.add_mutually_exclusive_group()
    mode.add_argument("--memory", action="store_true", help="compare `accelerate`, plain and in INT4, with the default")
    mode.add_argument("--accuracy", action="store_true", help="for granite: measure error instead of speed")
    args = parser.parse_args()
    if args.accuracy and args.model != "granite":
        parser.error("--accuracy needs the real model, granite")
    args.prompt = args.prompt or (128 if args.device.type == "cpu" else 4096)
    return args


def build_model(args: argparse.Namespace) -> torch.nn.Module:
    dtype = getattr(torch, args.dtype)
    if args.model == "granite":
        return transformers.AutoModelForCausalLM.from_pretrained(GRANITE, dtype=dtype).to(args.device)
    config = transformers.Qwen3MoeConfig(
        num_hidden_layers=args.layers,
        num_experts_per_tok=8,
        num_key_value_heads=4,
        norm_topk_prob=True,
        **QWEN3_SIZES[args.model],
    )
    with args.device:
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=dtype)
    # At the default size, attention's output drowns the embedding, and all tokens go to the same few experts.
    torch.nn.init.normal_(model.get_input_embeddings().weight)
    return model.eval()


def now(device: torch.device) -> float:
    if device.type != "cpu":
        getattr(torch, device.type).synchronize(device)
    return time.perf_counter()


def run_once(model: torch.nn.Module, tokens: torch.Tensor, prompt: int) -> tuple[float, float, torch.Tensor]:
    """Seconds for the prefill and per decode step, and the last logits. Every run is fed the same tokens."""
    start = now(tokens.device)
    output = model(tokens[:, :prompt], use_cache=True, logits_to_keep=1)
    prefilled = now(tokens.device)
    for token in tokens[:, prompt:].split(1, dim=1):
        output = model(token, past_key_values=output.past_key_values, use_cache=True)
    return prefilled - start, (now(tokens.device) - prefilled) / (tokens.shape[1] - prompt), output.logits.float()


def median_rates(args: argparse.Namespace, runs: list[tuple[float, float, torch.Tensor]]) -> tuple[float, float]:
    """Tokens per second at prefill and decode. The first run compiles, and is not counted."""
    prefill, step = (statistics.median(run[part] for run in runs[1:]) for part in (0, 1))
    return args.batch * args.prompt / prefill, args.batch / step


def random_tokens(args: argparse.Namespace, model: torch.nn.Module) -> torch.Tensor:
    return torch.randint(model.config.vocab_size, (args.batch, args.prompt + args.steps), device=args.device)


def memory_used(device: torch.device) -> tuple[int, int]:
    """Bytes at the peak so far, and now. On the CPU they are the process's resident set, with mapped files."""
    if device.type != "cpu":
        return torch.accelerator.max_memory_allocated(device), torch.accelerator.memory_allocated(device)
    status = dict(line.split(":", 1) for line in Path("/proc/self/status").read_text().splitlines())
    peak, current = (int(status[key].split()[0]) * 1024 for key in ("VmHWM", "VmRSS"))
    return peak, current


def describe(args: argparse.Namespace, model: torch.nn.Module) -> str:
    on_cuda = args.device.type == "cuda"
    hardware = (
        torch.cuda.get_device_name(args.device) if on_cuda else f"{args.device}, {torch.get_num_threads()} threads"
    )
    return (
        f"{args.model}, {model.config.num_hidden_layers} layers, {args.dtype}, on {hardware}; "
        f"torch {torch.__version__}, transformers {transformers.__version__}\n"
        f"batch {args.batch}, prompt {args.prompt}, {args.steps} decode steps, median of {args.rounds} rounds"
    )


def compare_accuracy(model: torch.nn.Module) -> int:
    """On 16 passages of 64 tokens. Flipped choices of expert make any one passage a matter of chance."""
    text = " ".join((Path(__file__).parents[1] / "LICENSE").read_text().split())
    tokens = transformers.AutoTokenizer.from_pretrained(GRANITE)(text, return_tensors="pt").input_ids
    tokens = tokens[0, :1024].reshape(16, 64).to(model.device)

    def logits(implementation: str) -> torch.Tensor:
        model.set_experts_implementation(implementation)
        return model(tokens).logits

    results = {name: logits(name) for name in IMPLEMENTATIONS}
    model.float()
    exact = logits("eager").double()
    errors = {name: float((result - exact).norm() / exact.norm()) for name, result in results.items()}
    for name, error in errors.items():
        print(f"{name:<12}{error:.2e} from the logits in fp32")
    return 0 if errors["moe_hal"] <= errors["eager"] else 1


@torch.no_grad()
def measure_alone(args: argparse.Namespace, options: dict[str, str] | None) -> tuple[str, list[float]]:
    """The set-up's description, and a row of `compare_memory`."""
    torch.manual_seed(0)
    model = build_model(args)
    start = now(args.device)
    if options is not None:
        accelerate(model, **options)
    seconds, tokens = now(args.device) - start, random_tokens(args, model)
    rates = median_rates(args, [run_once(model, tokens, args.prompt) for _ in range(1 + args.rounds)])
    sizes = model.get_memory_footprint(), *memory_used(args.device)
    return describe(args, model), [*rates, *(size / 1e9 for size in sizes), seconds]


def compare_memory(args: argparse.Namespace) -> int:
    rows = {}
    for name, options in VARIANTS.items():
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            description, rows[name] = pool.submit(measure_alone, args, options).result()
    columns = "prefill tok/s", "decode tok/s", "weights GB", "peak GB", "at the end GB", "switch s"
    print(description, f"{'':<18}" + "".join(f"{column:>15}" for column in columns), sep="\n")
    for name, row in rows.items():
        print(f"{name:<18}" + "".join(f"{value:>15.2f}" for value in row))
    default = rows.pop("transformers")
    return 0 if all(row[part] >= default[part] for row in rows.values() for part in (0, 1)) else 1


def main() -> int:
    args = parse_arguments()
    if args.memory:
        return compare_memory(args)
    register()
    torch.manual_seed(0)
    model = build_model(args)
    torch.set_grad_enabled(False)
    if args.accuracy:
        return compare_accuracy(model)
    tokens = random_tokens(args, model)
    print(describe(args, model), flush=True)

    runs = defaultdict(list)
    for _ in range(1 + args.rounds):
        for name in IMPLEMENTATIONS:
            model.set_experts_implementation(name)
            runs[name].append(run_once(model, tokens, args.prompt))

    print(f"{'experts':<12}{'prefill tok/s':>15}{'decode tok/s':>15}{'logits vs eager':>18}")
    rates, eager_logits = {}, runs["eager"][-1][2]
    for name, results in runs.items():
        rates[name] = median_rates(args, results)
        difference = float((results[-1][2] - eager_logits).norm() / eager_logits.norm())
        print(f"{name:<12}{rates[name][0]:>15.1f}{rates[name][1]:>15.1f}{difference:>18.1e}")
    return 0 if all(rates["moe_hal"][part] == max(rate[part] for rate in rates.values()) for part in (0, 1)) else 1


if __name__ == "__main__":
    sys.exit(main())
