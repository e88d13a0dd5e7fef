"""A stand-in for DeepEP's buffer, for one rank at a time.

The rank receives those of its own tokens that are for its own experts, and `combine` returns its share of the result.
So a test runs each rank on the same tokens, and adds the shares.
"""

from types import SimpleNamespace

import numpy as np
import paddle

from moe_hal.testing import Target, to_numpy

PADDLE = Target("paddle")
CAPACITY = 64


class Transfer:
    """An event, or a receive hook. The tensor holds NaN until it has been waited for."""

    def __init__(self, array, dtype):
        self.array, self.dtype = array, dtype
        self.tensor = PADDLE.tensor(np.full(array.shape, np.nan), dtype)

    def current_stream_wait(self):
        self.tensor.copy_(PADDLE.tensor(self.array, self.dtype), False)


class Buffer:
    def __init__(self, group, *sizes, **options):
        self.group, self.cleaned, self.sent_fp8 = group, 0, False

    @staticmethod
    def get_dispatch_config(ranks):
        return SimpleNamespace(get_nvl_buffer_size_hint=lambda *_: 0, get_rdma_buffer_size_hint=lambda *_: 0)

    get_combine_config = get_dispatch_config
    get_low_latency_rdma_size_hint = staticmethod(lambda *_: 0)

    def set_num_sms(self, count):
        pass

    def clean_low_latency_buffer(self, *sizes):
        self.cleaned += 1

    def _local(self, topk_idx, num_experts):
        assert topk_idx.dtype == paddle.int64
        ids, count = to_numpy(topk_idx), num_experts // self.group.world_size
        assert ids.max(initial=0) < num_experts
        return np.where(ids // count == self.group.rank, ids % count, -1), count

    def get_dispatch_layout(self, topk_idx, num_experts, **options):
        return None, None, np.zeros(num_experts), None, None

    def dispatch(self, x, topk_idx, topk_weights, num_tokens_per_expert, **options):
        ids, count = self._local(topk_idx, len(num_tokens_per_expert))
        here = (ids >= 0).any(1)
        rows, weights = Transfer(to_numpy(x)[here], "bfloat16"), np.where(ids >= 0, to_numpy(topk_weights), 0)
        counts = np.bincount(ids[ids >= 0], minlength=count).tolist()
        return rows.tensor, PADDLE.tensor(ids[here]), PADDLE.tensor(weights[here], "float32"), counts, here, rows

    def combine(self, x, handle, **options):
        result = np.zeros((len(handle), x.shape[1]))
        result[handle] = to_numpy(x)
        transfer = Transfer(result, "bfloat16")
        return transfer.tensor, None, transfer

    def low_latency_dispatch(self, x, topk_idx, expertwise_scale, most, num_experts, use_fp8, **options):
        ids, count = self._local(topk_idx, num_experts)
        slots = [np.nonzero(ids == expert) for expert in range(count)]
        rows = np.full((count, CAPACITY, x.shape[1]), np.nan, np.float32)
        for expert, (tokens, _) in enumerate(slots):
            rows[expert, : len(tokens)] = to_numpy(x)[tokens]
        self.sent_fp8, received = use_fp8, PADDLE.tensor(rows, "bfloat16")
        if use_fp8:
            blocks = rows.reshape(count, CAPACITY, -1, 128)
            scales = np.abs(blocks).max(-1) / np.float32(448)
            values = (blocks / scales[..., None]).reshape(rows.shape).astype("float8_e4m3fn")
            # DeepEP's scales are column-major.
            received = PADDLE.tensor(values), PADDLE.tensor(scales.transpose(0, 2, 1).copy()).transpose([0, 2, 1])
        return received, PADDLE.tensor(np.int32([len(tokens) for tokens, _ in slots])), slots, None, None

    def low_latency_combine(self, x, topk_idx, topk_weights, handle, **options):
        assert (x.dtype, x.shape[:2]) == (paddle.bfloat16, [len(handle), CAPACITY])
        result, weights = np.zeros((topk_idx.shape[0], x.shape[2])), to_numpy(topk_weights)
        for rows, (tokens, slots) in zip(to_numpy(x), handle, strict=True):
            result[tokens] += rows[: len(tokens)].astype(np.float64) * weights[tokens, slots, None]
        transfer = Transfer(result, "bfloat16")
        return transfer.tensor, None, transfer.current_stream_wait


class PrefillRunner:
    """What FastDeploy's runners do with the buffer."""

    def __init__(self, num_experts, redundant_experts_num, ep_group, **options):
        self.num_experts = num_experts  # without the redundant ones, as in FastDeploy 2.6
        self.ep_engine = SimpleNamespace(
            async_finish=True, num_experts=num_experts + redundant_experts_num, deepep_engine=Buffer(ep_group)
        )
        self.buffer = self.ep_engine.deepep_engine

    def clean_low_latency_buffer(self):
        self.buffer.clean_low_latency_buffer()

    def dispatch(self, x, topk_idx, topk_weights):
        return self.buffer.dispatch(x, topk_idx, topk_weights, np.zeros(self.num_experts))

    def combine(self, y, handle, recv_topk_weights):
        return self.buffer.combine(y, handle)[::2]


class DecoderRunner(PrefillRunner):
    def dispatch(self, x, topk_idx, topk_weights, use_fp8=False):
        return self.buffer.low_latency_dispatch(x, topk_idx, None, CAPACITY, self.ep_engine.num_experts, use_fp8)[:3]

    def combine(self, y, topk_idx, topk_weights, handle):
        result, _, hook = self.buffer.low_latency_combine(y, topk_idx, topk_weights, handle)
        hook()
        return result


class XpuDecoderRunner(DecoderRunner):
    def dispatch(self, x, topk_idx, topk_weights):
        rows, counts, handle = super().dispatch(x, topk_idx, topk_weights)
        return rows, None, counts, handle, -1
