"""Which conformance cases each kernel declines. expected_support/ holds the answers, so that a change shows.

The survey runs no kernel. It offers the first call of each step of each case to every kernel, and goes on to the next
step. After adding a case, or changing what a kernel takes, rewrite the files and read their diff:

    pytest -k expected_support --update-support
"""

import collections
import contextlib
import dataclasses

import numpy as np
import pytest

from moe_hal import _ops
from moe_hal._dispatch import dispatcher, registry
from moe_hal.plugin import Kernel, lead_tensor
from moe_hal.testing import conformance
from moe_hal.testing._trial import Trial

DECLARED = ("formats", "activations", "scorings", "extras")


class _CallMadeError(Exception):
    pass


class _FirstCalls(Trial):
    @contextlib.contextmanager
    def step(self, *args, **kwargs):
        with contextlib.suppress(_CallMadeError), super().step(*args, **kwargs):
            yield


def first_calls(case, target):
    """Those without tokens are left out, since they reach no kernel."""
    calls, runner_for = [], _ops.runner_for

    def intercept(call, forced):
        if 0 in lead_tensor(call).shape:
            return runner_for(call, "composite")
        calls.append(call)
        raise _CallMadeError

    with pytest.MonkeyPatch.context() as patch, np.errstate(all="ignore"):
        patch.setattr(_ops, "runner_for", intercept)
        case.check(_FirstCalls(target, ""))
    return calls


def answer(kernel, call, target, name):
    """One of "serves", "declines", and "unlisted" for what the kernel's declaration rules out before it is asked."""
    asked = []
    watched = dataclasses.replace(kernel, objection=lambda call: asked.append(call) or kernel.objection(call))
    if dispatcher._objection(watched, call, target.platform, name) is None:
        return "serves"
    return "declines" if asked else "unlisted"


def takes_all_of(case, target, name):
    """Whether the kernel called "backend:kernel" accepts every step, and so has no excuse not to run the case."""
    backend, _, own_name = name.partition(":")
    (kernel,) = [k for k in registry.kernels_of(registry.backends()[backend]) if (k.op, k.name) == (case.op, own_name)]
    return {answer(kernel, call, target, name) for call in first_calls(case, target)} == {"serves"}


def declaration(kernel):
    """What it lists, where that is not the default."""
    defaults = Kernel(kernel.op, "default", print)
    changed = [name for name in DECLARED if getattr(kernel, name) != getattr(defaults, name)]
    return [f"{name}: {' '.join(sorted(getattr(kernel, name)))}" for name in changed]


def refusals(answers):
    if not any(counts["serves"] for counts in answers.values()):
        return ["declines everything"]
    return sorted(
        f"declines {case}" + (f" ({counts['declines']} of {counts.total()} steps)" if counts["serves"] else "")
        for case, counts in answers.items()
        if counts["declines"]
    )


def survey(target, backends):
    """As text: a heading for each kernel of `backends`, and under it what it lists and what it declines."""
    kernels = {
        (kernel.op, f"{backend}:{kernel.name}"): kernel
        for backend in backends
        for kernel in registry.kernels_of(registry.backends()[backend])
        if target.framework in kernel.frameworks
    }
    answers = {key: {} for key in kernels}
    for case in conformance.cases():
        names = [name for op, name in kernels if op == case.op]
        calls = first_calls(case, target) if names and not case.large else []
        for name in names:
            counts = collections.Counter(answer(kernels[case.op, name], call, target, name) for call in calls)
            answers[case.op, name][case.name] = counts
    return "".join(
        "\n  ".join([" ".join(key), *declaration(kernels[key]), *refusals(answers[key])]) + "\n"
        for key in sorted(kernels)
    )
