"""Two ranks of vLLM, which split each expert's width or deal out whole experts."""

import json
import multiprocessing
import os

import pytest
import torch
from cpu_engine import engine, generate, moe_runner
from tiny_checkpoints import write_checkpoint
from vllm.plugins import load_general_plugins

# The checkpoint, whether the experts are dealt out, and a rank's count of experts and their width.
SPLITS = {
    "glm": (dict(family="glm4_moe"), False, [8, 128]),
    "glm-by-expert": (dict(family="glm4_moe"), True, [4, 256]),
    "gpt-oss": (dict(family="gpt_oss"), False, [8, 128]),
    "gpt-oss-mxfp4-uneven": (dict(family="gpt_oss", spelling="mxfp4", width=96), False, [8, 64]),
    "gpt-oss-mxfp4-by-expert": (dict(family="gpt_oss", spelling="mxfp4"), True, [4, 256]),
    "fp8-block": (dict(spelling="fp8-block"), False, [8, 128]),
    "fp8-block-by-expert": (dict(spelling="fp8-block"), True, [4, 256]),
    "fp8-tensor": (dict(spelling="fp8-tensor"), False, [8, 128]),
    "awq": (dict(spelling="awq"), False, [8, 128]),
    "awq-cut-groups": (dict(spelling="awq", width=192), False, [8, 96]),
    "gptq-4-cut-groups": (dict(spelling="gptq-4", width=384), False, [8, 192]),
    "gptq-8-cut-groups": (dict(spelling="gptq-8", width=192), False, [8, 96]),
    "gptq-4-by-expert": (dict(spelling="gptq-4"), True, [4, 256]),
    "gptq-8-channel": (dict(spelling="gptq-8-channel"), False, [8, 128]),
    "ct-int4-asymmetric": (dict(spelling="ct-int4-asymmetric"), False, [8, 128]),
    "ct-fp8-channel": (dict(spelling="ct-fp8-channel"), False, [8, 128]),
    "ct-nvfp4": (dict(spelling="ct-nvfp4"), False, [8, 128]),
}


def run_rank(rank, work):
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE="2", MASTER_ADDR="127.0.0.1", MASTER_PORT="0")
    torch.distributed.init_process_group("gloo", (work / "store").as_uri(), rank=rank, world_size=2)
    for name, (_, by_expert, _) in SPLITS.items():
        two = dict(tensor_parallel_size=2, distributed_executor_backend="external_launcher")
        with engine(work / name, enable_expert_parallel=by_expert, **two) as llm:
            layer = moe_runner(llm).routed_experts
            weights = layer.quant_method.weights(layer)
            found = generate(llm), [weights.num_experts, weights.intermediate_size]
        (work / name / f"rank{rank}").write_text(json.dumps(found))


@pytest.fixture(scope="module")
def checkpoints(tmp_path_factory):
    """Each folder also holds what each rank made of it."""
    work = tmp_path_factory.mktemp("ranks")
    written = {name: write_checkpoint(work / name, **form) for name, (form, _, _) in SPLITS.items()}
    load_general_plugins()
    # A fork saves importing vLLM twice more. No engine or process group of this process is alive here.
    ranks = [multiprocessing.get_context("fork").Process(target=run_rank, args=(rank, work)) for rank in (0, 1)]
    for process in ranks:
        process.start()
    for process in ranks:
        process.join(timeout=300)
        process.kill()
    return written


@pytest.mark.parametrize("name", SPLITS)
def test_two_ranks_give_the_models_log_probabilities(name, checkpoints):
    checkpoint = checkpoints[name]
    for rank in (0, 1):
        results, share = json.loads((checkpoint.folder / f"rank{rank}").read_text())
        assert share == SPLITS[name][2]
        assert checkpoint.error_of(results) < checkpoint.tolerance
