"""Route some tokens and run their experts: first with two ops, then step by step, then as a layer.

It uses NumPy. The same calls take Paddle or PyTorch tensors, on any device.
"""

import numpy as np

import moe_hal as mh

T, E, H, WIDTH = 16, 32, 128, 64
rng = np.random.default_rng(0)
x = rng.standard_normal((T, H), np.float32)
router_weight = rng.standard_normal((E, H), np.float32) / H**0.5
gate_up = rng.standard_normal((E, 2 * WIDTH, H), np.float32) / H**0.5
down = rng.standard_normal((E, H, WIDTH), np.float32) / WIDTH**0.5
bias = rng.uniform(-0.1, 0.1, E).astype(np.float32)

# DeepSeek-V3's routing: sigmoid scores, a selection bias, and the best 4 experts within the best 2 of 4 groups.
config = mh.RouterConfig(top_k=4, scoring="sigmoid", n_group=4, topk_group=2, renormalize=True, scale=2.5)
weights = mh.ExpertWeights(gate_up, down)

routing = mh.route(x @ router_weight.T, config, bias=bias)
y = mh.experts(x, routing, weights)
print("token 0 goes to experts", routing.ids[0], "with weights", routing.weights[0])
print(mh.explain(mh.experts, x, routing, weights))

permuted = mh.permute(x, routing.ids, E)
hidden = mh.swiglu(mh.grouped_gemm(permuted.rows, gate_up, permuted.offsets))
stepwise = mh.unpermute(mh.grouped_gemm(hidden, down, permuted.offsets), permuted.row_of, routing.weights)
np.testing.assert_allclose(stepwise, y, atol=1e-5)

layer = mh.MoELayer(router_weight, config, weights, selection_bias=bias)
np.testing.assert_allclose(layer(x), y, atol=1e-5)
print(layer)
