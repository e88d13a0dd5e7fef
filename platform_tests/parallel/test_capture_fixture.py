"""The `capture` fixture fails on a CPU for the reasons that a CUDA graph fails."""

import pytest

from moe_hal.testing import Target

torch = pytest.importorskip("torch")
pytestmark = pytest.mark.parametrize("target", [Target("torch")], ids=str)


def test_a_replay_follows_writes_but_not_a_replaced_tensor(target, capture):
    state = {"x": torch.ones(2), "calls": torch.zeros(1)}
    step = capture(lambda: (state["calls"].add_(1), state["x"][1:] * 2)[1])
    state["x"].fill_(3)
    state["x"] = torch.zeros(2)
    assert step().tolist() == [6]
    assert state["calls"].tolist() == [2]  # the call before the capture, and the replay


@pytest.mark.parametrize("read", [lambda fw, x: x.sum().item(), lambda fw, x: fw.to_numpy(x), lambda fw, x: x.tolist()])
def test_a_capture_cannot_read_values(target, capture, read):
    with pytest.raises(RuntimeError, match="during a capture"):
        capture(lambda: read(target.fw, torch.ones(2)))
