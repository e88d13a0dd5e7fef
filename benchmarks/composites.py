"""Time the composite `experts` beside transformers' eager expert loop, and replay it from a CUDA graph.

On a GPU it uses qwen3-30b's shape in bf16, and exits with 1 unless backend="composite" is 3 times as fast as
the loop. Without one it runs a tiny shape, which only checks the results. Needs PyTorch and transformers.
"""

import argparse
import functools
import statistics
import sys
import time

import torch
from transformers import Qwen3MoeConfig
from transformers.models.qwen3_moe.modeling_qwen3_moe import Qwen3MoeExperts

import moe_hal as mh
from moe_hal._cli._shapes import SHAPES, Shape
from moe_hal._contract import ExpertsCall, GroupedGemmCall
from moe_hal._dispatch.dispatcher import runner_for
from moe_hal._frameworks import framework_of
from moe_hal.backends.composite import _experts, _gemm
from moe_hal.testing import relative_error, tolerance

TARGET = 3.0
ROUNDS = 9


def eager_experts(shape, device):
    sizes = {"num_experts": shape.experts, "hidden_size": shape.hidden, "moe_intermediate_size": shape.intermediate}
    config = Qwen3MoeConfig(**sizes)
    config._experts_implementation = "eager"
    with torch.device(device):
        module = Qwen3MoeExperts(config).bfloat16()
    module.gate_up_proj.normal_(std=shape.hidden**-0.5)
    module.down_proj.normal_(std=shape.intermediate**-0.5)
    return module


def sliced_experts(x, routing, weights):
    """The form that DCU, XPU and ROCm devices get. Dispatch never offers it on CUDA, as it waits for the host."""

    def run(call):
        return _gemm.by_slices(call) if isinstance(call, GroupedGemmCall) else runner_for(call, "composite")(call)

    return _experts.experts(ExpertsCall(framework_of(x), x, *routing, weights), run)


def median_milliseconds(contenders, device):
    """Wall time from an idle device to a finished result, with the contenders taking turns."""
    synchronize = torch.cuda.synchronize if device == "cuda" else lambda: None
    times = {name: [] for name in contenders}
    for _ in range(ROUNDS):
        for name, run in contenders.items():
            synchronize()
            start = time.perf_counter()
            run()
            synchronize()
            times[name].append(1e3 * (time.perf_counter() - start))
    return {name: statistics.median(samples) for name, samples in times.items()}


def captured(run):
    run()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = run()

    def replay():
        graph.replay()
        return result

    return replay


def measure(module, shape, tokens, device):
    """Print a line for each contender, and return what failed."""
    weights = mh.ExpertWeights(module.gate_up_proj, module.down_proj)
    x = torch.randn(tokens, shape.hidden, device=device).bfloat16()

    def new_routing():
        best = torch.randn(tokens, shape.experts, device=device).topk(shape.top_k)
        return best.values.softmax(-1).bfloat16(), best.indices

    routing = new_routing()
    forms = {
        backend: functools.partial(mh.experts, x, routing, weights, backend=backend)
        for backend in ("composite", "composite:static")
    }
    graphs = {name: captured(run) for name, run in forms.items() if device == "cuda"}
    # The graphs must follow a routing that they were not captured with.
    for tensor, values in zip(routing, new_routing(), strict=True):
        tensor.copy_(values)
    failures = [f"the replay of {name} differs" for name in graphs if not torch.equal(graphs[name](), forms[name]())]

    contenders = {
        "transformers eager": lambda: module(x, routing[1], routing[0]),
        **forms,
        "sliced form": functools.partial(sliced_experts, x, routing, weights),
        **{f"{name}, graph": replay for name, replay in graphs.items()},
    }
    in_fp32 = {name: tensor.float() for name, tensor in module.named_parameters()}
    expected = torch.func.functional_call(module, in_fp32, (x.float(), routing[1], routing[0].float()))
    errors = {name: relative_error(run(), expected) for name, run in contenders.items()}
    times = median_milliseconds(contenders, device)
    speedups = {name: times["transformers eager"] / times[name] for name in times}
    for name in contenders:
        print(f"{tokens:6}  {name:26} {times[name]:8.3f} {speedups[name]:8.2f} {errors[name]:9.1e}")

    failures += [f"{name} is inaccurate" for name in list(errors)[1:] if errors[name] > tolerance("bfloat16")]
    if device == "cuda" and speedups["composite"] < TARGET:
        failures.append(f"composite is under {TARGET} times the eager loop")
    return [f"{tokens} tokens: {failure}" for failure in failures]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--tokens", type=int, nargs="+", default=[16, 1024])
    args = parser.parse_args()

    torch.set_grad_enabled(False)
    torch.manual_seed(0)
    shape = SHAPES["qwen3-30b"] if args.device == "cuda" else Shape(16, 4, 64, 32)
    module = eager_experts(shape, args.device)
    print(
        f"{shape}, bf16, torch {torch.__version__}, {torch.cuda.get_device_name() if args.device == 'cuda' else 'CPU'}"
    )
    print(f"{'tokens':>6}  {'':26} {'ms':>8} {'speedup':>8} {'error':>9}")
    failures = [failure for tokens in args.tokens for failure in measure(module, shape, tokens, args.device)]
    sys.exit("\n".join(failures) or 0)


if __name__ == "__main__":
    main()
