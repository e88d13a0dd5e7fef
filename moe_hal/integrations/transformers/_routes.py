"""Recording and replaying the experts that a whole model chooses."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

import torch

from moe_hal import UnsupportedError
from moe_hal.integrations.transformers._accelerate import blocks_of, router_of
from moe_hal.integrations.transformers._forwards import installed
from moe_hal.integrations.transformers._router import Router
from moe_hal.plugin import Tensor


class _Track:
    """One block's ids, as [batch, positions, K]. The router sees flat rows, so the block's input gives the shape."""

    shape: tuple[int, ...] = ()

    def note_shape(self, block: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        x = next(iter([*args, *kwargs.values()]))
        self.shape = (1, *x.shape[:-1])[-2:]


class _Recording(_Track):
    def __init__(self) -> None:
        self.calls: list[Tensor] = []

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def add(self, ids: Tensor) -> None:
        self.calls.append(ids.reshape(*self.shape, ids.shape[1]).clone())  # a CUDA graph reuses its results' memory


class _Replay(_Track):
    def __init__(self, ids: Tensor) -> None:
        self.left = ids

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def take(self, device: Any) -> Tensor:
        (batch, positions), left = self.shape, self.left
        if batch != left.shape[0] or positions > left.shape[1]:
            raise ValueError(
                f"the model got a batch of {batch} with {positions} positions; expected a batch of {left.shape[0]} "
                f"with at most {left.shape[1]}, which is what is left of the routes"
            )
        self.left = left[:, positions:]
        return left[:, :positions].to(device, torch.int32 if left.element_size() < 8 else left.dtype).flatten(0, 1)


class Routes:
    """What `record_routes` has recorded."""

    def __init__(self, tracks: list[_Recording]) -> None:
        self._tracks = tracks

    @property
    def ids(self) -> Tensor:
        """int32 [batch, positions, MoE layers, K]. Each call's positions follow those of the call before."""
        shapes = [[ids.shape for ids in track.calls] for track in self._tracks]
        if not shapes[0] or any(other != shapes[0] for other in shapes):
            raise ValueError("the model has not run, or not all its MoE blocks have run on the same tokens")
        if len(batches := {shape[0] for shape in shapes[0]}) > 1:
            raise ValueError(f"the model ran on batches of {sorted(batches)}; expected one size in each recording")
        device = self._tracks[0].calls[0].device
        return torch.stack([torch.cat(track.calls, 1).to(device) for track in self._tracks], 2)


def _routers(model: Any) -> list[tuple[Any, Router]]:
    routers = []
    for name, block in blocks_of(model):
        module = router_of(block)
        router = None if module is None else installed(module)
        if not isinstance(router, Router):
            raise UnsupportedError(
                f"moe_hal does not run the router of {name}; call accelerate(model), and see its log"
            )
        routers.append((block, router))
    return routers


@contextlib.contextmanager
def _attached(routers: list[tuple[Any, Router]], role: str, tracks: list[Any]) -> Iterator[None]:
    if any(getattr(router, role) is not None for _, router in routers):
        raise RuntimeError(f"the model is already {role} routes")
    with contextlib.ExitStack() as stack:
        for (block, router), track in zip(routers, tracks, strict=True):
            stack.enter_context(block.register_forward_pre_hook(track.note_shape, with_kwargs=True))
            stack.callback(setattr, router, role, None)
            setattr(router, role, track)
        yield


@contextlib.contextmanager
def record_routes(model: Any) -> Iterator[Routes]:
    """Record the experts that an accelerated model uses in each call, or in each step of `generate`."""
    routers = _routers(model)
    tracks = [_Recording() for _ in routers]
    with _attached(routers, "recording", tracks):
        yield Routes(tracks)


@contextlib.contextmanager
def replay_routes(model: Any, ids: Tensor) -> Iterator[None]:
    """Have an accelerated model use the experts `ids` [batch, positions, MoE layers, K] instead of choosing.

    Each call takes the next positions, so the steps of a `generate` can be replayed in one call, and the reverse.
    The routing weights still come from the model's own scores.
    """
    routers = _routers(model)
    if not isinstance(ids, torch.Tensor) or ids.dtype not in (torch.uint8, torch.int16, torch.int32, torch.int64):
        raise TypeError(f"ids is {getattr(ids, 'dtype', type(ids).__name__)}; expected a tensor of integers")
    expected = len(routers), routers[0][1].config.top_k
    if ids.shape[2:] != expected:
        raise ValueError(f"ids has shape {list(ids.shape)}; expected [batch, positions, {expected[0]}, {expected[1]}]")
    with _attached(routers, "replaying", [_Replay(part) for part in ids.unbind(2)]):
        yield
