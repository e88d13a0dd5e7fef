import pytest


@pytest.fixture
def capture(target):
    """Turns a function into one that replays it: from a graph under PyTorch on CUDA, and elsewhere by calling it.

    The function has run once by then, and its result is overwritten by each replay.
    """

    def capture(function):
        function()
        if (target.framework, target.platform) != ("torch", "cuda"):
            return function
        import torch

        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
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
