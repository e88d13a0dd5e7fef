"""Tensors that are not what their shape and strides say: freed, shrunk, negated, wrapped, or saved by autograd."""

import dataclasses

import numpy as np
import pytest

import moe_hal as mh
from moe_hal.integrations.fastdeploy import get_moe_scores
from moe_hal.parallel import ExpertParallel, shard_intermediate
from moe_hal.rl import RoutingRecord, update_weights
from moe_hal.testing import Target, assert_close, assert_same_bits, random_routing, random_weights, to_numpy

T, E, H, WIDTH, K = 4, 4, 16, 8, 2
CONFIG = mh.RouterConfig(K)


def arrays():
    rng, weights = np.random.default_rng(0), random_weights(E, H, WIDTH, biases=True)
    shapes = {"x": (T, H), "out": (T, H), "logits": (T, E), "router": (E, H), "bias": (E,), "gate": (1, H)}
    floats = {name: rng.standard_normal(shape, np.float32) for name, shape in shapes.items()}
    routing_weights, ids = random_routing(T, E, K)
    integers = {"ids": ids, "record": ids, "offsets": np.int32([0, 1, 2, 3, 4]), "positions": np.arange(T)}
    integers["loads"] = np.zeros(E, np.int32)
    return floats | integers | weights.tensors() | {"routing_weights": routing_weights, "buffer": ids[:, None]}


class Tensors(dict):
    """Every tensor that the calls below take. It notes which of them a call asks for."""

    def __init__(self, target):
        super().__init__({name: target.tensor(array) for name, array in arrays().items()})
        self.target, self.used = target, {}

    def __getattr__(self, name):
        return self.used.setdefault(name, self[name])

    @property
    def weights(self):
        return mh.ExpertWeights(self.gate_up, self.down, gate_up_bias=self.gate_up_bias, down_bias=self.down_bias)

    def other_weights(self, experts=E):
        return self.target.weights(random_weights(experts, H, WIDTH, biases=True, seed=1))

    def layer(self, **options):
        shared = {"shared": self.other_weights(1), "shared_gate": self.gate}
        return mh.MoELayer(self.router, CONFIG, self.weights, logit_bias=self.bias, **shared, **options)


OPS = {
    "route": lambda t: mh.route(t.logits, CONFIG, bias=t.bias).weights,
    "replay": lambda t: mh.route(t.logits, CONFIG, replay_ids=t.ids).weights,
    "permute": lambda t: mh.permute(t.x, t.ids, E).rows,
    "grouped_gemm": lambda t: mh.grouped_gemm(t.x, t.gate_up, t.offsets, bias=t.gate_up_bias),
    "swiglu": lambda t: mh.swiglu(t.x, t.bias),
    "unpermute": lambda t: mh.unpermute(t.x, t.ids, t.routing_weights),
    "experts": lambda t: mh.experts(t.x, (t.routing_weights, t.ids), t.weights, out=t.out),
    "layer": lambda t: t.layer()(t.x, replay_ids=t.ids, record=t.record),
    "invariant layer": lambda t: t.layer(batch_invariant=True)(t.x, replay_ids=t.ids),
    "read": lambda t: RoutingRecord(t.buffer, E).read(0, t.positions),
    "shard": lambda t: ExpertParallel(E).shard(t.weights).down,
    "quantize": lambda t: mh.ExpertWeights(t.gate_up, t.down).quantize("int8").down_scale,
    "dequantize": lambda t: mh.ExpertWeights(t.gate_up, t.down).dequantize("float16").down,
    "dispatch": lambda t: ExpertParallel(E).dispatch(t.x, (t.routing_weights, t.ids)).x,
}
WRITES = {
    "experts": (OPS["experts"], "out"),
    "composite": (
        lambda t: mh.experts(t.x, (t.routing_weights, t.ids), t.weights, out=t.out, backend="composite"),
        "out",
    ),
    "update_weights": (lambda t: update_weights(t.weights, t.other_weights()), "down"),
    "apply_placement": (lambda t: ExpertParallel(E).apply_placement([1, 0, 3, 2], t.weights), "down"),
    "record": (OPS["layer"], "record"),
    "FastDeploy's loads": (
        lambda t: get_moe_scores(t.logits, 1, 1, K, 1.0, t.bias, False, t.ids, t.positions, t.loads),
        "loads",
    ),
    "write": (lambda t: RoutingRecord(t.buffer, E).write(0, t.positions, t.ids), "buffer"),
}
ENTRIES = OPS | {name: call for name, (call, _) in WRITES.items()}


def tensors_on(target, *frameworks):
    if target.framework not in frameworks:
        pytest.skip(f"needs {' or '.join(frameworks)}")
    return Tensors(target)


def each_argument(tensors, call):
    """The name of each tensor that `call` takes, which is put back after its turn."""
    call(tensors)
    for name, tensor in list(tensors.used.items()):
        yield name
        tensors[name] = tensor
        tensors.used.clear()


@pytest.mark.parametrize("entry", ENTRIES)
@pytest.mark.parametrize(("offset", "step"), [(0, 1), (64, 1), (0, 2)])
def test_a_view_of_a_freed_or_shrunk_buffer_is_refused_on_any_call(target, entry, offset, step):
    tensors, call = tensors_on(target, "torch"), ENTRIES[entry]
    for name in each_argument(tensors, call):
        values = tensors[name]
        flat = values.new_zeros(offset + values.numel() * (stride := 1 if name == "buffer" else step))
        tensors[name] = flat[offset::stride].view(values.shape).copy_(values)
        tensors.used.clear()
        call(tensors)  # so that its signature is known
        needed = flat.nbytes - (stride - 1) * flat.itemsize
        flat.untyped_storage().resize_(needed)
        call(tensors)
        for size in needed - 1, 0:
            flat.untyped_storage().resize_(size)
            with pytest.raises(ValueError, match="freed"):
                call(tensors)


@pytest.mark.parametrize("entry", ENTRIES)
def test_paddle_s_tensors_that_lack_their_memory_are_refused_on_any_call(target, entry):
    tensors, call = tensors_on(target, "paddle"), ENTRIES[entry]
    paddle = pytest.importorskip("paddle")

    def freed(tensor):
        tensor = tensor.clone()
        tensor._clear_data()
        return tensor

    def shrunk(tensor):
        first = tensor[:1].clone().reshape([-1])[:1].clone()
        first.get_tensor()._set_dims(list(tensor.shape))
        return first

    def overreaching(tensor):
        return paddle.as_strided(tensor, tensor.shape, [stride * 4096 for stride in tensor.get_strides()])

    tells_size = hasattr(paddle.Tensor, "_holder_size")
    for name in each_argument(tensors, call):
        values = tensors[name]
        spoilers = [freed, shrunk, overreaching] if tells_size and name != "buffer" else [freed, shrunk]
        # A device rounds small allocations up, so that these would still fit, and may lack as_strided.
        for spoil in spoilers if target.platform == "cpu" else [freed]:
            tensors[name] = spoil(values)
            tensors.used.clear()
            with pytest.raises(ValueError, match="freed"):
                call(tensors)


@pytest.mark.parametrize("op", OPS)
def test_lazily_negated_views_have_their_own_sign(target, op):
    tensors, call = tensors_on(target, "torch"), OPS[op]
    torch, expected = pytest.importorskip("torch"), to_numpy(call(tensors)).copy()
    for name in each_argument(tensors, call):
        values = tensors[name]
        if values.is_floating_point():
            pair = torch.complex(values, -values)
            for known, negated in (pair.real, pair.conj().imag), (values, torch._neg_view(-values)):
                for tensors[name] in known, negated:
                    tensors.used.clear()
                    assert_close(call(tensors), expected)
                assert negated.is_neg()


def test_freed_weights_are_not_sliced():
    torch = pytest.importorskip("torch")
    weights = mh.ExpertWeights(torch.ones(2, 8, 4), torch.ones(2, 4, 4))
    weights.down.untyped_storage().resize_(0)
    with pytest.raises(ValueError, match=r"weights.down .*freed"):
        shard_intermediate(weights, 0, 2)


def test_a_wrapper_subclass_is_named_with_its_parts():
    torch = pytest.importorskip("torch")

    class Int8Tensor(torch.Tensor):  # as torchao's are made
        __torch_dispatch__ = classmethod(lambda *args: NotImplemented)

        def __tensor_flatten__(self):
            return ["qdata", "scale"], None

    tensors = Tensors(Target("torch"))
    tensors["down"] = torch.Tensor._make_wrapper_subclass(Int8Tensor, tensors["down"].shape)
    with pytest.raises(ValueError, match=r"down is a Int8Tensor, a tensor subclass that wraps others \(qdata, scale\)"):
        OPS["experts"](tensors)


@pytest.mark.parametrize("write", WRITES)
def test_a_backward_pass_that_saved_an_overwritten_tensor_raises(target, write):
    tensors, (call, name) = tensors_on(target, "torch", "paddle"), WRITES[write]
    for _ in range(2):  # the second call's signature is known
        saved = tensors[name]
        version = saved._version if target.framework == "torch" else saved.inplace_version
        loss = None
        if target.fw.dtype(saved) == "float32":
            factor = target.tensor(np.ones(saved.shape), "float32")
            setattr(factor, *{"torch": ("requires_grad", True), "paddle": ("stop_gradient", False)}[target.framework])
            loss = (factor * saved).sum()
        call(tensors)
        assert (saved._version if target.framework == "torch" else saved.inplace_version) > version
        if loss is not None:
            with pytest.raises(RuntimeError, match="inplace operation"):
                loss.backward()


def test_out_is_filled_in_and_out_of_inference_mode(target):
    tensors = tensors_on(target, "torch")
    expected = to_numpy(OPS["experts"](tensors)).copy()
    with pytest.importorskip("torch").inference_mode():
        version = tensors["out"]._version
        OPS["experts"](tensors)
        assert tensors["out"]._version > version
        assert_same_bits(OPS["experts"](Tensors(target)), expected)


def test_capture_is_asked_of_the_tensor_s_own_device(monkeypatch):
    torch, current = pytest.importorskip("torch"), [0]

    @dataclasses.dataclass
    class Guard:
        ordinal: int

        def __enter__(self):
            current.append(self.ordinal)

        def __exit__(self, *error):
            current.pop()

    monkeypatch.setattr(torch.cuda, "device", Guard)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: current[-1])
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: current[-1] == 1)
    fw, device = Target("torch").fw, Target("torch").device._replace(kind="cuda")
    for current[0] in 0, 1:
        assert [fw.is_capturing(device._replace(ordinal=n)) for n in range(3)] == [False, True, False]
