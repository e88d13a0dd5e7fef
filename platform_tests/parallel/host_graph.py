"""What a CUDA graph does, on PyTorch's CPU, so that a test of graph capture can fail without a GPU.

A replay runs none of the captured Python. It repeats the recorded operations on the same memory.
"""

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves


def written_by(op, args, kwargs):
    given = dict(zip((argument.name for argument in op._schema.arguments), args, strict=False)) | kwargs
    return [given[arg.name] for arg in op._schema.arguments if arg.alias_info and arg.alias_info.is_write]


class HostGraph(TorchDispatchMode):
    """Captures what runs in its `with` block. It sees PyTorch's own operations alone, and no native kernel."""

    def __init__(self):
        super().__init__()
        self._steps, self._overwritten = [], []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if op in (torch.ops.aten._local_scalar_dense.default, torch.ops.aten.nonzero.default):
            raise RuntimeError(f"{op} waits for the device, which cannot be done during a capture")
        written = written_by(op, args, kwargs)
        self._overwritten += [(tensor, tensor.clone()) for tensor in written]
        result = op(*args, **kwargs)
        if not op.is_view:
            self._steps.append((op, args, kwargs, [] if written else tree_leaves(result)))
        return result

    def __exit__(self, *error):
        super().__exit__(*error)
        # A real capture runs nothing.
        for tensor, values in reversed(self._overwritten):
            tensor.copy_(values)

    def replay(self):
        for op, args, kwargs, results in self._steps:
            for result, values in zip(results, tree_leaves(op(*args, **kwargs)), strict=False):
                result.copy_(values)
