"""Helpers for writing backends. `moe_hal.plugin` exports them."""
