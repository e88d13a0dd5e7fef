"""Gaudi's ops under Paddle and PyTorch, and the quirks of its tensors."""

import functools

import numpy as np
import pytest

from moe_hal._frameworks import framework_named, framework_of
from vendor_stand_ins.arithmetic import (
    HALVES,
    gated,
    new,
    read,
    rounded,
)

E2M1 = np.outer([1, -1], [0, 0.5, 1, 1.5, 2, 3, 4, 6]).ravel()


def gaudi_experts(x, ids, weights, gate_ups, downs, permuted, activation, first, last, dtypes, fault):
    dtype = framework_of(x).dtype(x)
    values, slots = read(x, dtypes, (None, None)), read(ids, "int64", (x.shape[0], None))
    factors, hidden = read(weights, dtype, slots.shape), values.shape[1]
    assert isinstance(gate_ups, list) and len(gate_ups) == len(downs) == last - first + 1 and slots.min() >= 0
    y = np.zeros(values.shape)
    for expert in range(first, last + (fault != "exclusive range")):
        tokens, chosen = np.nonzero(slots == expert)
        assert len(set(tokens)) == len(tokens), "only top-k ids are documented"
        if len(tokens):
            gate_up = read(gate_ups[expert - first], dtype, (None, hidden) if permuted else (hidden, None))
            down = read(downs[expert - first], dtype, (hidden, None) if permuted else (None, hidden))
            gate_up, down = (gate_up.T, down.T) if permuted else (gate_up, down)
            activated = rounded(gated(values[tokens] @ gate_up, fault, activation), x)
            y[tokens] += factors[tokens, chosen][:, None] * (activated @ down)
    return new(y, x)


def paddlenlp_ops(fault):
    def mixture_of_experts(x, ids, weights, gate_ups, downs, permuted, activation, first, last, measure, /):
        assert measure is False
        y = gaudi_experts(x, ids, weights, gate_ups, downs, permuted, activation, first, last, "bfloat16", fault)
        return y, new(np.zeros(len(downs)), x, "float32")

    return {"paddlenlp_ops": [mixture_of_experts]}


def habana(fault):
    def mixture_of_experts(
        *, hidden_states, expert_routing_table, router_weights, w12, w3, permuted_weights, activation, **expert_range
    ):
        tensors, dtypes = (hidden_states, expert_routing_table, router_weights, w12, w3), (*HALVES, "float32")
        first, last = expert_range.pop("experts_min"), expert_range.pop("experts_max")
        assert not expert_range
        return gaudi_experts(*tensors, permuted_weights, activation, first, last, dtypes, fault)

    def mxfp4_experts(x, ids, weights, projections, activate, *, block_size, permuted_weights, is_fp4, **expert_range):
        """`projections` holds the lists of packed weights, scales and biases, for each of the two GEMMs."""
        assert (block_size, permuted_weights, is_fp4) == (32, True, True)
        if not is_lazy() and not compiled_by:
            pytest.fail("the op is blocked in eager mode, where it can hang the card")
        values, slots = read(x, "bfloat16", (None, None)), read(ids, "int32", (len(x), None))
        factors, y = read(weights, "bfloat16", slots.shape), np.zeros(values.shape)
        assert expert_range == {"experts_min": 0, "experts_max": len(projections[0][0]) - 1} and slots.min() >= 0

        def project(rows, expert, packed, scales, biases=None):
            codes = read(packed[expert], "uint8", (None, rows.shape[1] // 2)).astype(np.uint8)
            nibbles = np.stack([codes & 15, codes >> 4][:: -1 if fault == "high nibble first" else 1], axis=2)
            powers = read(scales[expert], "uint8", (len(codes), rows.shape[1] // 32)) - 127
            matrix = E2M1[nibbles].reshape(len(codes), -1) * np.exp2(powers).repeat(32, axis=1)
            return rows @ matrix.T + (0 if biases is None else read(biases[expert], "bfloat16", (len(codes),)))

        for expert in np.unique(slots[slots <= expert_range["experts_max"]]):
            tokens, chosen = np.nonzero(slots == expert)
            assert len(set(tokens)) == len(tokens), "only top-k ids are documented"
            hidden = rounded(activate(project(values[tokens], expert, *projections[0])), x)
            y[tokens] += factors[tokens, chosen][:, None] * project(hidden, expert, *projections[1])
        return new(y, x)

    def mxfp4_fused_weights(x, ids, weights, w12, w3, d_scale_w12, d_scale_w3, *, activation, **options):
        activate = functools.partial(gated, fault=fault, activation=activation)
        return mxfp4_experts(x, ids, weights, [(w12, d_scale_w12), (w3, d_scale_w3)], activate, **options)

    def bias_mxfp4_fused_weights(x, ids, weights, w12, w3, b12, b3, s12, s3, *, alpha=1.702, limit=7.0, **options):
        def activate(projected):
            gate, up = np.minimum(projected[:, ::2], limit), projected[:, 1::2].clip(-limit, limit)
            return gate * np.exp(-np.logaddexp(0, -alpha * gate)) * (up + 1)

        return mxfp4_experts(x, ids, weights, [(w12, s12, b12), (w3, s3, b3)], activate, **options)

    def is_lazy():
        return fault == "lazy mode"

    def compile(function, *, backend, fullgraph):
        assert backend == "hpu_backend" and not is_lazy()

        def compiled(*args, **kwargs):
            compiled_by.append(backend)
            try:
                return function(*args, **kwargs)
            finally:
                compiled_by.pop()

        return compiled

    compiled_by = []
    if fault != "before MXFP4":
        mixture_of_experts.mxfp4_fused_weights = mxfp4_fused_weights
        mixture_of_experts.bias_mxfp4_fused_weights = bias_mxfp4_fused_weights
    return {
        "habana_frameworks.torch.core": [],
        "habana_frameworks.torch.utils.internal": [is_lazy],
        "torch.ops.hpu": [mixture_of_experts],
        "torch": [compile],
    }


def lazy_mode():
    """A context in which every PyTorch tensor is as Gaudi's are until their graph has run: on a null storage."""
    import torch

    class NullStorage:
        def __init__(self, storage):
            self.nbytes = self.size = storage.nbytes

        def data_ptr(self):
            return 0

    class Lazy(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            if function is torch.Tensor.data_ptr:
                return args[0].storage_offset() * args[0].element_size()
            result = function(*args, **(kwargs or {}))
            return NullStorage(result) if function is torch.Tensor.untyped_storage else result

    return Lazy()


def key_operands_by_address(monkeypatch):
    """Gaudi's Paddle kernels do, so a second operand at one address takes the first one's shape."""
    tensor_type = framework_named("paddle").tensor_type

    def keyed(operator):
        def run(first, second):
            is_alias = isinstance(second, tensor_type) and first.data_ptr() == second.data_ptr()
            return operator(first, first if is_alias else second)

        return run

    for name in ("eq", "ne", "lt", "le", "gt", "ge", "add", "sub", "mul", "truediv", "and", "or"):
        monkeypatch.setattr(tensor_type, f"__{name}__", keyed(getattr(tensor_type, f"__{name}__")))
