"""Expert parallelism over two processes: prefill, decode, and a rebalance in place.

    python examples/expert_parallel.py

It starts its own processes, on the CPU with gloo. On several GPUs, start them with torchrun, use
`init_process_group("nccl")` and make the tensors on each process's device; the rest stays as it is.
"""

import datetime
import os
import tempfile

import torch
import torch.distributed as dist

import moe_hal as mh
from moe_hal.parallel import ExpertParallel, rebalance

RANKS, EXPERTS, SLOTS, HIDDEN, WIDTH = 2, 8, 10, 64, 32


def serve(rank, folder):
    timeout = datetime.timedelta(seconds=120)
    dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=RANKS, timeout=timeout)

    # The same model on every rank. MoELayer.from_pretrained(..., parallel=ep) would read this rank's experts alone.
    torch.manual_seed(0)
    router, config = torch.randn(EXPERTS, HIDDEN) / 8, mh.RouterConfig(top_k=2, renormalize=True)
    weights = mh.ExpertWeights(torch.randn(EXPERTS, 2 * WIDTH, HIDDEN) / 8, torch.randn(EXPERTS, HIDDEN, WIDTH) / 8)
    popularity = torch.tensor([0.0, 0, 0, 0, 3, 0, 1, 0])
    whole = mh.MoELayer(router, config, weights, logit_bias=popularity)

    # Two spare slots, for replicas of whichever experts turn out to be busy.
    ep = ExpertParallel(EXPERTS, placement=rebalance([1] * EXPERTS, SLOTS, RANKS), count_loads=True)
    layer = mh.MoELayer(router, config, ep.shard(weights), logit_bias=popularity, parallel=ep)

    torch.manual_seed(1 + rank)
    prompt = torch.randn(200 + 100 * rank, HIDDEN)
    torch.testing.assert_close(layer(prompt), whole(prompt))  # prefill: exactly the rows needed

    loads, before = ep.loads(reset=True), ep.placement
    ep.apply_placement(rebalance(loads, SLOTS, RANKS), layer.weights)

    step = torch.randn(3 * rank, HIDDEN)  # rank 0 is idle, and still takes part
    torch.testing.assert_close(layer(step, capacity=4), whole(step))  # decode: fixed sizes, no host sync

    print(f"rank {rank} held experts {before.experts_of(rank)} and now holds {ep.local_experts}")
    if rank == 0:
        print(f"largest load over the mean: {before.imbalance(loads):.2f}, now {ep.placement.imbalance(loads):.2f}")
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    if os.path.exists("/sys/class/net/lo"):
        os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.spawn(serve, (folder,), RANKS)
