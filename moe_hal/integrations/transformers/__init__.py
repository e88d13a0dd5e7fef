"""Runs a transformers model's MoE blocks through moe_hal.

`accelerate(model)` serves the routers, routed experts and shared experts of a loaded model. After `register()`,
`experts_implementation="moe_hal"` serves the routed experts alone.
"""

from moe_hal.integrations.transformers._accelerate import accelerate
from moe_hal.integrations.transformers._hook import register
from moe_hal.integrations.transformers._routes import Routes, record_routes, replay_routes

__all__ = ["Routes", "accelerate", "record_routes", "register", "replay_routes"]
