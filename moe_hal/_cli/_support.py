"""The support table: every backend's kernels by platform and framework, and what they have run on."""

from __future__ import annotations

from collections.abc import Iterator

from moe_hal._contract import OPS
from moe_hal._dispatch.backend import Backend, Evidence
from moe_hal._dispatch.registry import backends, kernels_of

_INTRODUCTION = """\
# Support table

<!-- Generated from the backend folders: python -m moe_hal info --support-table > docs/support.md -->

For each platform and framework, the backends are listed in the order in which dispatch tries them, and each cell
names a backend's kernels for that op. A kernel may still object to a call: `paddle_native`'s do unless the installed
Paddle registers them. [Platforms](platforms.md) gives the vendor kernels' limits.

| Has run on | Meaning |
|---|---|
| **real hardware** | The conformance suite has passed on that hardware. |
| stand-ins only | It has passed on a CPU, against imitations of the vendor's ops or device. |
| not run | Neither. |
"""
_LABELS = {"hardware": "**real hardware**", "stand-in": "stand-ins only", "not run": "not run"}


def _row(*cells: str) -> str:
    return f"| {' | '.join(cells)} |"


def _rows(platform: Backend) -> Iterator[str]:
    served = platform.evidence or {name for kernel in kernels_of(platform) for name in kernel.frameworks}
    for framework in sorted(served):
        for backend in backends().values():
            kernels = [kernel for kernel in kernels_of(backend) if framework in kernel.frameworks]
            if kernels and (backend is platform or backend.detect is None):
                key = framework if backend is platform else f"{framework}@{platform.name}"
                evidence = backend.evidence.get(key, Evidence("not run"))
                label = _LABELS[evidence.level] + (f" ({evidence.note})" if evidence.note else "")
                names = [", ".join(kernel.name for kernel in kernels if kernel.op == op) or "-" for op in OPS]
                yield _row(framework, f"`{backend.name}`", label, *names)


def support_page() -> str:
    """The whole page, in Markdown."""
    header = [_row("Framework", "Backend", "Has run on", *(f"`{op}`" for op in OPS)), "|---" * (3 + len(OPS)) + "|"]
    sections = [_INTRODUCTION]
    for name, backend in sorted(backends().items()):
        if backend.detect is not None:
            sections.append("\n".join([f"## {name}", "", *header, *_rows(backend), ""]))
    return "\n".join(sections)
