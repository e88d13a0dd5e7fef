"""The support table: every backend's kernels by platform and framework, and what they have run on."""

from __future__ import annotations

from collections.abc import Iterator

from moe_hal._contract import OPS
from moe_hal._dispatch.backend import Evidence, serves
from moe_hal._dispatch.registry import backends, kernels_of

_INTRODUCTION = """\
# Support table

<!-- Generated from the backend folders: python -m moe_hal info --support-table > docs/support.md -->

For each platform and framework, the backends are listed in the order in which dispatch tries them, and each cell
names a backend's kernels for that op. A kernel may still object to a call: `paddle_native`'s do unless the installed
Paddle registers them. [Platforms](platforms.md) gives the vendor kernels' limits.

| Has run on | Meaning |
|---|---|
| **real hardware** | The conformance suite has passed on that hardware, unless the entry names other tests. |
| emulated | Their source has passed it on [an emulator](platforms.md#the-emulator), which shows nothing of speed. |
| stand-ins only | It has passed on a CPU, against imitations of the vendor's ops or device. |
| compiled only | The vendor's compiler accepts the kernels. |
| not run | None of those. |
"""
_LABELS = {"hardware": "**real hardware**", "stand-in": "stand-ins only"}


def _row(*cells: str) -> str:
    return f"| {' | '.join(cells)} |"


def _frameworks_by_platform() -> dict[str, set[str]]:
    found: dict[str, set[str]] = {}
    for backend in backends().values():
        taken = {name for kernel in kernels_of(backend) for name in kernel.frameworks}
        if backend.detect is not None:
            found.setdefault(backend.name, set()).update(backend.evidence or taken)
        for platform in backend.platforms:
            found.setdefault(platform, set()).update(taken)
    return found


def _rows(platform: str, frameworks: set[str]) -> Iterator[str]:
    for framework in sorted(frameworks):
        for backend in backends().values():
            kernels = [kernel for kernel in kernels_of(backend) if framework in kernel.frameworks]
            if kernels and serves(backend, platform):
                key = framework if backend.name == platform else f"{framework}@{platform}"
                evidence = backend.evidence.get(key, Evidence("not run"))
                label = _LABELS.get(evidence.level, evidence.level) + (f" ({evidence.note})" if evidence.note else "")
                names = [", ".join(kernel.name for kernel in kernels if kernel.op == op) or "-" for op in OPS]
                yield _row(framework, f"`{backend.name}`", label, *names)


def support_page() -> str:
    """The whole page, in Markdown."""
    header = [_row("Framework", "Backend", "Has run on", *(f"`{op}`" for op in OPS)), "|---" * (3 + len(OPS)) + "|"]
    sections = [_INTRODUCTION]
    for platform, frameworks in sorted(_frameworks_by_platform().items()):
        sections.append("\n".join([f"## {platform}", "", *header, *_rows(platform, frameworks), ""]))
    return "\n".join(sections)
