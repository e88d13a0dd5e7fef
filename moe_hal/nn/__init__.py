"""`MoELayer` as a framework's module: `moe_hal.nn.torch.MoE` and `moe_hal.nn.paddle.MoE`."""

__all__: list[str] = []
