"""What release 0.1.0 made public is still there. Only additions that no existing caller can notice are allowed."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
import surface

from moe_hal.testing import Target

RELEASED = json.loads(Path(__file__).with_name("released_surface.json").read_text())


def is_compatible(old, new):
    """Whether every call that fits the parameters `old` means the same under `new`."""
    old, new = (text.split(", ") if text else [] for text in (old, new))
    positional = [part for part in old if not part.startswith("*")]
    added = [part for part in new if part not in old]
    return (
        new[: len(positional)] == positional
        and set(old) <= set(new)
        and all("=" in part or part in ("*", "**") for part in added)
    )


@pytest.mark.parametrize(
    ("new", "expected"),
    [
        ("a, b=1, *c=2", True),
        ("a, b=1, d=0, *e=3, *c=2", True),
        ("a, d=0, b=1, *c=2", False),
        ("a, b=2, *c=2", False),
        ("a, *b=1, *c=2", False),
        ("z, b=1, *c=2", False),
        ("a, b=1", False),
        ("a, b=1, *c=2, *d", False),
    ],
)
def test_the_comparison_allows_only_optional_additions(new, expected):
    assert is_compatible("a, b=1, *c=2", new) is expected


@pytest.mark.parametrize("module", RELEASED["names"])
def test_names_and_signatures(module):
    if module.startswith("moe_hal.nn."):
        pytest.importorskip(module.rpartition(".")[2])
    released, now = RELEASED["names"][module], surface.names(module)
    assert not released.keys() - now.keys()
    changed = {
        name: (old, now[name])
        for name, old in released.items()
        if old is not None and (now[name] is None or not is_compatible(old, now[name]))
    }
    assert not changed


def test_command_options():
    released, now = RELEASED["options"], surface.options()
    for option, old in released.items():
        assert now[option]["takes"] == old["takes"], option
        if now[option]["choices"] is not None:
            assert old["choices"] is not None and set(old["choices"]) <= set(now[option]["choices"]), option
    commands = {option.split()[0] for option in released}
    added = [option for option in now.keys() - released.keys() if option.split()[0] in commands]
    assert not [option for option in added if now[option]["takes"][1]], "a new option is required"


def test_torch_schemas():
    pytest.importorskip("torch")
    for name, schema in surface.torch_schemas().items():
        (old, old_results), (new, new_results) = (s.split(") -> ") for s in (RELEASED["torch_schemas"][name], schema))
        assert is_compatible(old, new) and old_results == new_results, schema


@pytest.mark.parametrize("case", RELEASED["state_dicts"])
def test_state_dict_entries(case):
    framework, format = case.split()
    pytest.importorskip(framework)
    if format == "fp8_block" and not Target(framework).fw.has_dtype("float8_e4m3fn"):
        pytest.skip("needs FP8 tensors")
    assert surface.state_dict(framework, None if format == "dense" else format) == RELEASED["state_dicts"][case]


@pytest.mark.full
def test_the_suite_takes_a_platform_after_a_space_and_with_no_path(pytestconfig):
    command = [sys.executable, "-m", "pytest", "--platform", "abacus"]
    done = subprocess.run(command, cwd=pytestconfig.rootpath, capture_output=True, text=True)
    assert done.returncode and "no device matches --platform" in done.stdout + done.stderr, done.stdout + done.stderr
