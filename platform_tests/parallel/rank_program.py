"""One of the processes of test_processes.py: `python rank_program.py FRAMEWORK DEVICE FOLDER`.

Starting a framework is the slow part, so a process runs every scenario, in each of its groups. A failed check
is noted and not raised, which keeps the ranks in step for the scenarios after it.
"""

import contextlib
import datetime
import json
import os
import re
import sys
import time
import traceback
from pathlib import Path

import rank_scenarios
import step_scenarios

from moe_hal._frameworks import Device
from moe_hal.parallel import ExpertParallel
from moe_hal.testing import Target

SHORT_TIMEOUT = 4


def groups_in(framework, world):
    """The members of each group. Paddle's gloo gets no smaller ones, since its `new_group` fails now and then."""
    return [*([[1, 3], [0, 2, 3]] if framework == "torch" else []), list(range(world))]


def scenarios_for(size):
    """Three ranks show all that can come of one going wrong: the other two agree, and must still get no result."""
    return rank_scenarios.SCENARIOS + (step_scenarios.SCENARIOS if size == 3 else [])


class Job:
    """A rank's view of one group."""

    def __init__(self, target, group, rank, size):
        self.target, self.group, self.rank, self.size = target, group, rank, size
        self.failures = []

    @contextlib.contextmanager
    def checking(self, label=""):
        try:
            yield
        except AssertionError:
            self.failures.append(f"{label}\n{traceback.format_exc()}")

    @contextlib.contextmanager
    def raises(self, kind, pattern):
        try:
            yield
        except kind as error:
            if not re.search(pattern, str(error)):
                self.failures.append(f"expected {pattern!r}\n{traceback.format_exc()}")
        else:
            self.failures.append(f"expected {kind}: {pattern!r}, but nothing was raised")


def start_torch(rank, world, folder):
    import torch.distributed as dist

    timeout = datetime.timedelta(seconds=240)
    dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=world, timeout=timeout)
    groups = [dist.new_group(members, timeout=timeout) for members in groups_in("torch", world)[:-1]]
    return [*groups, None], dist


def start_paddle(rank, world, folder):
    import paddle.distributed as dist

    dist.init_parallel_env()
    return [None], dist


def error_after_losing_a_rank(target, group, rank, lose):
    """Whether the others get an error when the last rank is lost after set-up."""
    ep = ExpertParallel(8, group)
    x, routing, _ = rank_scenarios.tokens_of(Job(target, group, rank, ep.num_ranks), 5, 8)
    if rank == ep.num_ranks - 1:
        return lose()
    try:
        ep.dispatch(x, routing)
    except RuntimeError:
        return "error"
    return "no error"


def main(framework, device, folder):
    rank, world, target = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"]), Target(framework, Device(device))
    groups, dist = {"torch": start_torch, "paddle": start_paddle}[framework](rank, world, folder)
    report = {"scenarios": {}}

    def save():
        Path(folder, f"{rank}.json").write_text(json.dumps(report))

    for members, group in zip(groups_in(framework, world), groups, strict=True):
        for scenario in scenarios_for(len(members)):
            if rank in members:
                job = Job(target, group, members.index(rank), len(members))
                try:
                    scenario(job)
                except Exception:
                    job.failures.append(traceback.format_exc())
                report["scenarios"][f"{scenario.__name__} on {len(members)} ranks"] = job.failures
                save()
            dist.barrier()  # Paddle's gloo lets no rank wait for more than 30 s

    if framework == "torch":  # Paddle has no setting for that timeout
        impatient = dist.new_group(timeout=datetime.timedelta(seconds=SHORT_TIMEOUT))
        report["silent"] = error_after_losing_a_rank(target, impatient, rank, lambda: None)
        save()
        dist.barrier()

    def die():
        time.sleep(0.5)  # so that the others are already waiting
        os._exit(0)

    report["dead"] = error_after_losing_a_rank(target, None, rank, die)
    save()
    os._exit(0)  # a broken group cannot be shut down


if __name__ == "__main__":
    main(*sys.argv[1:])
