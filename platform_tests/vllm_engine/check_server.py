"""`vllm serve`, with the engine in a process of its own and the model traced by torch.compile."""

import contextlib
import json
import os
import signal
import socket
import subprocess
import sys
import time
import urllib.request
from pathlib import Path

import pytest
from cpu_engine import NEW_TOKENS, PROMPTS, SETTINGS, VOCABULARY
from tiny_checkpoints import write_checkpoint

LOOPBACK = urllib.request.build_opener(urllib.request.ProxyHandler({}))


@contextlib.contextmanager
def server(folder, log):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    command = [Path(sys.executable).with_name("vllm"), "serve", folder, "--host=127.0.0.1", f"--port={port}"]
    command += [f"--{name}" if value is True else f"--{name}={json.dumps(value)}" for name, value in SETTINGS.items()]
    with log.open("w") as output:
        process = subprocess.Popen(command, stdout=output, stderr=output, start_new_session=True)
    try:
        deadline = time.monotonic() + 600
        while "Application startup complete" not in log.read_text():
            if process.poll() is not None or time.monotonic() > deadline:
                pytest.fail(f"the server did not start:\n{log.read_text()}", pytrace=False)
            time.sleep(0.5)
        yield f"http://127.0.0.1:{port}"
    finally:
        process.terminate()
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(30)
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)


def complete(address, prompt):
    """As one result of `generate`."""
    body = dict(prompt=prompt, max_tokens=NEW_TOKENS, temperature=0, ignore_eos=True, return_token_ids=True)
    body |= dict(logprobs=VOCABULARY, prompt_logprobs=VOCABULARY, return_tokens_as_token_ids=True)
    headers = {"Content-Type": "application/json"}
    request = urllib.request.Request(f"{address}/v1/completions", json.dumps(body).encode(), headers)
    with LOOPBACK.open(request, timeout=120) as response:
        (choice,) = json.load(response)["choices"]
    table = [[step[str(token)]["logprob"] for token in range(VOCABULARY)] for step in choice["prompt_logprobs"][1:]]
    table += [[step[f"token_id:{token}"] for token in range(VOCABULARY)] for step in choice["logprobs"]["top_logprobs"]]
    return [*prompt, *choice["token_ids"]], table


def test_a_server_gives_the_models_log_probabilities(tmp_path):
    checkpoint, log = write_checkpoint(tmp_path / "model", spelling="awq"), tmp_path / "log"
    with server(checkpoint.folder, log) as address:
        results = [complete(address, prompt) for prompt in PROMPTS]
    assert checkpoint.error_of(results) < checkpoint.tolerance
    printed = log.read_text()
    assert "moe_hal serves ExpertWeights(E=8, H=256, I=256, int4" in printed
    assert "moe_hal leaves" not in printed
    assert "CompilationMode.DYNAMO_TRACE_ONCE" in printed
