"""For test_processes.py: a decode step captured with its NCCL collectives, on the one rank that a card allows."""

import os
from unittest import mock

import numpy as np
import pytest
import torch
import torch.distributed as dist

from moe_hal._frameworks import Device
from moe_hal.parallel import ExpertParallel
from moe_hal.parallel._torch_group import TorchGroup
from moe_hal.testing import Target, assert_close, random_routing, random_weights, reference, tolerance


def main():
    dist.init_process_group("nccl", store=dist.HashStore(), rank=0, world_size=1)
    # A group of one would otherwise skip the transport.
    with mock.patch("moe_hal.parallel._expert_parallel.wrap_group", return_value=TorchGroup(None)):
        ep = ExpertParallel(8, placement=[*range(8), 0, 0, 1, 2])
    target, weights = Target("torch", Device("cuda")), random_weights(8, 256, 128, "bfloat16", quantization="fp8_block")
    host = np.random.default_rng(0).standard_normal((32, 256)).astype("bfloat16"), random_routing(32, 8, 2)
    expected, limit = reference.experts(*host, weights), tolerance("bfloat16", "fp8_block")
    x, routing, local = target.tensor(host[0]), [target.tensor(t) for t in host[1]], ep.shard(target.weights(weights))

    assert ep.experts(x[:0], [tensor[:0] for tensor in routing], local).shape == (0, 256)
    for capacity in None, 40:
        assert_close(ep.experts(x, routing, local, capacity=capacity), expected, limit)
    graph = torch.cuda.CUDAGraph()
    # NCCL's watchdog thread polls the device, which the default mode forbids during a capture.
    with torch.cuda.graph(graph, capture_error_mode="thread_local"):
        y = ep.experts(x, routing, local, capacity=40)
    ep.apply_placement([3, 3, 4, 5, *range(7, -1, -1)], local)
    graph.replay()
    assert_close(y, expected, limit)

    # A second rank at another layer, which the device must notice with no help from the host.
    gather = ep._group.all_gather

    def with_a_stray_rank(rows):
        return torch.cat([gather(rows), rows + 1]) if len(rows) == 1 else gather(rows)

    torch.cuda.set_sync_debug_mode("error")
    with mock.patch.object(ep._group, "all_gather", with_a_stray_rank):
        poisoned = ep.experts(x, routing, local, capacity=40)
    torch.cuda.set_sync_debug_mode("default")
    graph.replay()
    assert poisoned.isnan().all() and y.isnan().all()
    with pytest.raises(ValueError, match="has returned NaN"):
        ep.experts(x, routing, local, capacity=40)
    graph.replay()
    assert_close(y, expected, limit)
    os._exit(0)  # shutting NCCL down can wait for ever on a live graph


if __name__ == "__main__":
    main()
