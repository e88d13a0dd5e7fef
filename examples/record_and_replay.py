"""An RL round: a rollout records its routing, the trainer replays it, and new weights arrive in place.

python examples/record_and_replay.py
"""

import numpy as np

import moe_hal as mh
from moe_hal.rl import RoutingRecord, update_weights

LAYERS, EXPERTS, TOP_K, HIDDEN, WIDTH, STEPS = 2, 16, 4, 64, 32, 20
rng = np.random.default_rng(0)


def normal(*shape):
    return rng.standard_normal(shape, np.float32) / 8


config = mh.RouterConfig(TOP_K, renormalize=True)
trainer = [
    mh.MoELayer(
        normal(EXPERTS, HIDDEN),
        config,
        mh.ExpertWeights(normal(EXPERTS, 2 * WIDTH, HIDDEN), normal(EXPERTS, HIDDEN, WIDTH)),
    )
    for _ in range(LAYERS)
]
# The rollout serves a cheaper copy, so left to themselves the two sometimes choose different experts.
rollout = [mh.MoELayer(t.router_weight.astype("bfloat16"), config, t.weights.quantize("int8")) for t in trainer]

# Decode two sequences, a token at a time, in a batch padded to three.
record = RoutingRecord(np.zeros((2 * STEPS, LAYERS, TOP_K), np.uint8), EXPERTS)
tokens = 8 * normal(2 * STEPS, HIDDEN)
for step in range(STEPS):
    positions = np.array([step, STEPS + step, -1])
    x = tokens[positions]
    for index, layer in enumerate(rollout):
        x = x + layer(x, record=record.recorder(index, positions))

# The trainer takes all the tokens at once, through the rollout's experts but with its own routing weights.
x, positions = tokens, np.arange(2 * STEPS)
for index, layer in enumerate(trainer):
    ids = record.read(index, positions)
    differing = (layer.route(x).ids != ids).any(axis=1).sum()
    print(f"layer {index}: the trainer would have routed {differing} of {len(x)} tokens differently")
    assert (layer.route(x, replay_ids=ids).ids == ids).all()
    x = x + layer(x, replay_ids=ids)

# After a training step, requantise into the rollout's own tensors.
for served, trained in zip(rollout, trainer, strict=True):
    trained.weights.down[...] += normal(EXPERTS, HIDDEN, WIDTH) / 10
    update_weights(served.weights, trained.weights)
    assert (served.weights.down == trained.weights.quantize("int8").down).all()
print("the rollout has the new weights")
