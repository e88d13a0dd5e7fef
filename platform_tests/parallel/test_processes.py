"""Expert and tensor parallelism on real processes, which talk over loopback. The checks are in *_scenarios.py."""

import importlib.util
import json
import os
import socket
import subprocess
import sys
import time
from pathlib import Path

import pytest
from rank_program import groups_in, scenarios_for

import moe_hal

TIME_LIMIT = 420


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def environment_of(rank, world, port):
    return {name: value for name, value in os.environ.items() if not name.startswith("MASTER_")} | {
        "PYTHONPATH": os.pathsep.join([str(Path(moe_hal.__file__).parents[1]), os.environ.get("PYTHONPATH", "")]),
        "OMP_NUM_THREADS": "1",
        "GLOO_SOCKET_IFNAME": "lo",
        "RANK": str(rank),
        "WORLD_SIZE": str(world),
        "PADDLE_DISTRI_BACKEND": "gloo",
        "PADDLE_MASTER": f"127.0.0.1:{port}",
        "PADDLE_CURRENT_ENDPOINT": f"127.0.0.1:{port}",
        "PADDLE_TRAINER_ID": str(rank),
        "PADDLE_TRAINERS_NUM": str(world),
    }


def run_world(framework, device, world, folder):
    """Each rank's report, and the end of what they all printed."""
    command = [sys.executable, str(Path(__file__).with_name("rank_program.py")), framework, device, str(folder)]
    port, deadline = free_port(), time.monotonic() + TIME_LIMIT
    with (folder / "log").open("w") as log:
        ranks = [
            subprocess.Popen(command, env=environment_of(r, world, port), stdout=log, stderr=log) for r in range(world)
        ]
    try:
        while time.monotonic() < deadline and {process.poll() for process in ranks} in ({None}, {None, 0}):
            time.sleep(0.1)
    finally:
        for process in ranks:
            process.kill()
            process.wait()
    files = [folder / f"{rank}.json" for rank in range(world)]
    reports = [json.loads(file.read_text()) if file.exists() else {"scenarios": {}} for file in files]
    return reports, (folder / "log").read_text()[-4000:]


@pytest.mark.parametrize(
    ("framework", "device", "world"),
    [
        ("torch", "cpu", 4),
        ("paddle", "cpu", 3),
        *(pytest.param("paddle", "cpu", world, marks=pytest.mark.full) for world in (2, 4)),
        pytest.param("torch", "cuda", 4, marks=pytest.mark.cuda),
    ],
)
def test_groups_of_two_three_and_four(framework, device, world, tmp_path):
    if importlib.util.find_spec(framework) is None:
        pytest.skip(f"needs {framework}")
    reports, log = run_world(framework, device, world, tmp_path)
    failures = [
        f"{name}, process {rank}: {failure}"
        for rank, report in enumerate(reports)
        for name, found in report["scenarios"].items()
        for failure in found
    ]
    assert not failures, "\n".join([*(failure.partition("\n")[0] for failure in failures), *failures[:8]])
    for rank, report in enumerate(reports):
        assert len(report["scenarios"]) == sum(
            len(scenarios_for(len(members))) for members in groups_in(framework, world) if rank in members
        ), log
    for report in reports[:-1]:
        assert report.get("dead") == "error", log
        assert framework == "paddle" or report.get("silent") == "error", log


@pytest.mark.cuda
def test_a_decode_step_is_captured_with_its_nccl_collectives():
    pytest.importorskip("torch")
    command = [sys.executable, str(Path(__file__).with_name("nccl_program.py"))]
    environment = environment_of(0, 1, 0) | {"NCCL_SOCKET_IFNAME": "lo", "NCCL_IB_DISABLE": "1"}
    done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=TIME_LIMIT)
    assert done.returncode == 0, done.stderr[-4000:]
