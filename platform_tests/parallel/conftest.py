import contextlib

import pytest

from moe_hal._dispatch import dispatcher


@contextlib.contextmanager
def capturing(target):
    """Yields a graph of what runs in the block."""
    import torch
    from host_graph import HostGraph

    if target.platform == "cuda":
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            yield graph
        return

    def refuse(*args):
        raise RuntimeError("values cannot pass between the host and the device during a capture")

    with pytest.MonkeyPatch.context() as patch, HostGraph() as graph:
        patch.setattr(target.fw, "is_capturing", lambda device: True)
        for owner, name in (torch, "from_numpy"), (torch.Tensor, "numpy"), (torch.Tensor, "tolist"):
            patch.setattr(owner, name, refuse)
        yield graph


@pytest.fixture
def static_composites_only(monkeypatch):
    """HostGraph cannot record a C kernel. As on CUDA, an eager call then gets the same kernel as a captured one."""
    kernels_of = dispatcher.kernels_of

    def static(backend):
        return [kernel for kernel in kernels_of(backend) if backend.name == "composite" and not kernel.waits_for_host]

    monkeypatch.setattr(dispatcher, "kernels_of", static)
    dispatcher.forget_choices()
    yield
    dispatcher.forget_choices()


@pytest.fixture
def capture(target, request):
    """Turns a function into one that replays it: from a graph under PyTorch on CUDA or the CPU, else by calling it.

    The function has run once by then, and its result is overwritten by each replay.
    """
    has_graphs = target.framework == "torch" and target.platform in ("cuda", "cpu")
    if has_graphs and target.platform == "cpu":
        request.getfixturevalue("static_composites_only")

    def capture(function):
        function()
        if not has_graphs:
            return function
        with capturing(target) as graph:
            result = function()

        def replay():
            graph.replay()
            return result

        return replay

    return capture


@pytest.fixture
def assign(target):
    """Overwrites a tensor with an array's values, keeping its address."""
    return lambda tensor, values: target.fw.copy_into(tensor, target.tensor(values, target.fw.dtype(tensor)))


@pytest.fixture
def track_gradients(target):
    """Has autograd track the tensors given."""
    if target.framework == "numpy":
        pytest.skip("NumPy has no autograd")
    flag = ("requires_grad", True) if target.framework == "torch" else ("stop_gradient", False)
    return lambda *tensors: [setattr(tensor, *flag) for tensor in tensors]
