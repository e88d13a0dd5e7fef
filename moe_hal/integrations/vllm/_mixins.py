"""Changes what one of vLLM's objects computes, and leaves it the object that vLLM takes it for."""

from __future__ import annotations

import functools


@functools.cache
def _subclass(mixin: type, theirs: type) -> type:
    # Python changes an object's class only to one with the same first base, so the members are copied.
    members = {name: member for name, member in vars(mixin).items() if not name.startswith("__")}
    # vLLM's loaders tell a checkpoint's layout from the name of the class, so that stays.
    return type(theirs.__name__, (theirs,), {**members, "__module__": mixin.__module__})


def mix_in(instance: object, mixin: type) -> None:
    theirs: type = type(instance)
    instance.__class__ = _subclass(mixin, theirs)
