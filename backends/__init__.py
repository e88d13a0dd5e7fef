"""One folder per platform. Each exposes `BACKEND`, a `moe_hal.plugin.Backend`."""
