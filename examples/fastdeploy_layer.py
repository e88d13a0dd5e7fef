"""A MoE layer written FastDeploy's way, in Paddle, with each of FastDeploy's switches in turn.

python examples/fastdeploy_layer.py
"""

import os

import paddle

import moe_hal as mh
from moe_hal.integrations.fastdeploy import get_moe_scores, moe_ffn


class FusedMoE(paddle.nn.Layer):
    def __init__(self, experts=16, hidden=64, width=32):
        super().__init__()
        self.gate = paddle.nn.Linear(hidden, experts, bias_attr=False)
        self.gate_correction_bias = self.create_parameter([1, experts])
        self.up_gate_proj_weight = self.create_parameter([experts, hidden, 2 * width])
        self.down_proj_weight = self.create_parameter([experts, width, hidden])

    def forward(self, x):
        _, topk_weights, topk_ids = get_moe_scores(
            self.gate(x),
            n_group=4,
            topk_group=2,
            top_k=4,
            routed_scaling_factor=2.5,
            e_score_correction_bias=self.gate_correction_bias,
            renormalize=True,
            topk_reduce_func=lambda weights: weights.sum(axis=-1, keepdim=True) + 1e-20,
            use_fused_cast=mh.platform_of(x).is_cuda(),
        )
        # As FastDeploy holds floats on CUDA and HPU. On XPU and the CPU its own are "out_in".
        weights = mh.ExpertWeights(self.up_gate_proj_weight, self.down_proj_weight, layout="in_out")
        return moe_ffn(x, topk_ids, topk_weights, weights)


paddle.seed(0)
layer, x = FusedMoE(), paddle.randn([10, 64])
expected = layer(x)
print(f"{expected.shape} on {mh.platform_of(x).name}")

for switch in "FD_USE_PHI_MOE_TOPK", "FD_USE_PHI_MOE_PERMUTE", "FD_MOE_PROB_IN_ADVANCE":
    os.environ[switch] = "1"
    difference = (paddle.linalg.norm(layer(x) - expected) / paddle.linalg.norm(expected)).item()
    print(f"also with {switch}=1: relative difference {difference:.1e}")
    assert difference < 1e-5
