"""Starts the real vLLM on the CPU, on loopback, with moe_hal's plugin found as an installed package's would be."""

import contextlib
import json
import logging.handlers
import os
import shutil
import sys
import tempfile
from pathlib import Path

import numpy as np
import pytest
import tomllib

HERE = Path(__file__).parent
ROOT = HERE.parents[1]
VOCABULARY, NEW_TOKENS = 64, 8
PROMPTS = [np.random.default_rng(length).integers(3, VOCABULARY, length).tolist() for length in (21, 9, 5, 2)]
SETTINGS = dict(
    skip_tokenizer_init=True,
    max_model_len=64,
    max_num_batched_tokens=64,
    max_num_seqs=4,
    max_logprobs=VOCABULARY,
    kv_cache_memory_bytes=1 << 24,
    compilation_config={"custom_ops": ["none"]},  # the others call C++
    kernel_config={"enable_jit_warmup": False},
)
_ENVIRONMENT = dict(
    MOE_HAL_VLLM="1",
    VLLM_NO_USAGE_STATS="1",
    DO_NOT_TRACK="1",
    HF_HUB_OFFLINE="1",
    VLLM_HOST_IP="127.0.0.1",
    GLOO_SOCKET_IFNAME="lo",
    VLLM_ENABLE_V1_MULTIPROCESSING="0",
    VLLM_CPU_OMP_THREADS_BIND="nobind",
    VLLM_CPU_CI_ENV="1",  # Dynamo with no Inductor
    OMP_NUM_THREADS="1",
)


def platform():
    return "torch_cpu_platform.TorchCpuPlatform"


def pytest_configure(config):
    """Set up this process and its children, before any test imports vLLM."""
    folder = Path(tempfile.mkdtemp(prefix="moe_hal-vllm-"))
    config.add_cleanup(lambda: shutil.rmtree(folder, ignore_errors=True))
    ours = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["entry-points"]["vllm.general_plugins"]
    (metadata := folder / "plugins_under_test-0.dist-info").mkdir()
    (metadata / "METADATA").write_text("Metadata-Version: 2.1\nName: plugins-under-test\nVersion: 0\n")
    (metadata / "entry_points.txt").write_text(
        "[vllm.platform_plugins]\ntorch_cpu = cpu_engine:platform\n"
        "[vllm.general_plugins]\ntorch_cpu_ops = torch_cpu_platform:prepare_vllm\n"
        + "".join(f"{name} = {target}\n" for name, target in ours.items())
    )
    sys.path.append(str(folder))
    paths = os.pathsep.join(map(str, (ROOT, HERE, folder)))
    os.environ.update(_ENVIRONMENT, PYTHONPATH=paths, VLLM_CACHE_ROOT=str(folder), VLLM_CONFIG_ROOT=str(folder))
    os.environ.setdefault("MOE_HAL_CACHE_DIR", str(folder / "kernels"))


@pytest.fixture
def warnings_logged():
    """A function that gives the plugin's warnings so far. caplog sees none, as vLLM's logger does not propagate."""
    handler, logger = logging.handlers.BufferingHandler(1000), logging.getLogger("vllm.moe_hal")
    handler.setLevel(logging.WARNING)
    logger.addHandler(handler)
    yield lambda: [record.getMessage() for record in handler.buffer]
    logger.removeHandler(handler)


@contextlib.contextmanager
def engine(folder, **settings):
    from vllm import LLM

    dtype = json.loads((folder / "config.json").read_text())["dtype"]  # left to itself, vLLM narrows fp32
    llm = LLM(str(folder), dtype=dtype, enforce_eager=True, enable_prefix_caching=False, **SETTINGS | settings)
    try:
        yield llm
    finally:
        if "distributed_executor_backend" not in settings:  # there the caller owns the process group
            llm.llm_engine.engine_core.shutdown()


def moe_runner(llm):
    (runner,) = (m for m in llm.apply_model(lambda model: list(model.modules()))[0] if hasattr(m, "routed_experts"))
    return runner


def generate(llm):
    """For each prompt: all its tokens, and the whole vocabulary's log-probabilities after each but the last."""
    from vllm import SamplingParams

    whole = dict(logprobs=VOCABULARY, prompt_logprobs=VOCABULARY)
    sampling = SamplingParams(temperature=0, max_tokens=NEW_TOKENS, ignore_eos=True, detokenize=False, **whole)
    results = []
    for prompts in (PROMPTS[:-1], PROMPTS[-1:]):  # a batch, and then one request alone
        for request in llm.generate([{"prompt_token_ids": prompt} for prompt in prompts], sampling, use_tqdm=False):
            (output,) = request.outputs
            steps = [*request.prompt_logprobs[1:], *output.logprobs]
            table = [[step[token].logprob for token in range(VOCABULARY)] for step in steps]
            results.append(([*request.prompt_token_ids, *output.token_ids], table))
    return results
