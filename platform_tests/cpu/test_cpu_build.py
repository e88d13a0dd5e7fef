"""Building the CPU kernels: with no compiler, with several processes at once, and when that is cut short."""

import os
import platform
import shlex
import sys
import time

import fresh_process
import pytest
from fresh_process import QUICK_BUILD

from moe_hal.backends.cpu import _library

pytestmark = pytest.mark.usefixtures("compiler")


def compiler_that(before_building, compiler, folder):
    """The real compiler, behind a script that runs a shell command ahead of each build."""
    script = folder / "compiler.sh"
    script.write_text(f'case "$*" in *-shared*) {before_building};; esac\nexec {compiler} "$@"\n')
    return shlex.join(["sh", str(script)])


@pytest.mark.parametrize(
    ("variables", "advice"),
    [
        ({"PATH": "", "CC": None}, "no C compiler called 'cc'; install GCC or Clang"),
        ({"CC": "false"}, "failed with status 1; install GCC"),
        ({"MOE_HAL_CFLAGS": "-include no-such-header.h"}, "no-such-header.h"),
    ],
)
def test_without_a_build_composites_serve_after_one_warning(variables, advice):
    code = """
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            check_experts(backend=None)
            mh.route(x, mh.RouterConfig(2))
            mh.swiglu(x)
        assert [warning.category for warning in caught] == [mh.FallbackWarning], caught
        assert mh.explain(mh.experts, x, routing, weights).backend == "composite"
        try:
            check_experts(backend="cpu")
        except mh.UnsupportedError as error:
            print(caught[0].message, error)
    """
    assert fresh_process.run(code, **variables).count(advice) >= 2


@pytest.mark.full
def test_eight_processes_race_on_an_empty_cache(compiler, tmp_path):
    # No build starts until all eight have missed the cache.
    arrivals, cache = tmp_path / "arrivals", tmp_path / "cache"
    wait = f"echo >> {arrivals}; while [ $(wc -l < {arrivals}) -lt 8 ]; do sleep 0.05; done"
    variables = {
        "CC": compiler_that(wait, compiler, tmp_path),
        "MOE_HAL_CACHE_DIR": cache,
        "MOE_HAL_CFLAGS": QUICK_BUILD,
    }
    racers = [fresh_process.start("check_experts()", **variables) for _ in range(8)]
    try:
        for racer in racers:
            fresh_process.finish(racer)
    finally:
        for racer in racers:
            if racer.poll() is None:
                fresh_process.stop(racer)
    assert len(os.listdir(cache)) == 2, "the ops, and the matmul of one format"
    before = arrivals.read_text()
    fresh_process.run("check_experts()", **variables)
    assert arrivals.read_text() == before, "a ninth process built again"


def test_a_process_killed_while_compiling_leaves_nothing_in_the_way(compiler, tmp_path):
    started, cache = tmp_path / "started", tmp_path / "cache"
    hang_once = f"[ -e {started} ] || {{ touch {started}; sleep 600; }}"
    variables = {"CC": compiler_that(hang_once, compiler, tmp_path), "MOE_HAL_CFLAGS": QUICK_BUILD, "TMPDIR": tmp_path}
    victim = fresh_process.start("check_experts()", MOE_HAL_CACHE_DIR=cache, **variables)
    while not started.exists():
        assert victim.poll() is None, victim.stderr.read()
        time.sleep(0.01)
    fresh_process.stop(victim)
    assert os.listdir(cache) == []
    fresh_process.run("check_experts()", MOE_HAL_CACHE_DIR=cache, **variables)

    # Loading half a library would crash the process.
    entry = max(cache.iterdir())
    size = entry.stat().st_size
    os.truncate(entry, size // 2)
    fresh_process.run("check_experts()", MOE_HAL_CACHE_DIR=cache, **variables)
    assert entry.stat().st_size > size // 2


def test_a_child_forked_during_a_build(compiler, tmp_path):
    started, proceed = tmp_path / "started", tmp_path / "proceed"
    pause = f"touch {started}; while [ ! -e {proceed} ]; do sleep 0.05; done"
    code = f"""
        import signal, threading, time
        threading.Thread(target=check_experts).start()
        while not os.path.exists("{started}"):
            time.sleep(0.01)
        if (pid := os.fork()) == 0:
            signal.alarm(120)  # a hang is a failure
            open("{proceed}", "w").close()
            check_experts()
            os._exit(0)
        assert os.waitpid(pid, 0)[1] == 0
    """
    variables = {"CC": compiler_that(pause, compiler, tmp_path), "MOE_HAL_CFLAGS": QUICK_BUILD}
    fresh_process.run(code, MOE_HAL_CACHE_DIR=tmp_path / "cache", **variables)


def test_threads_share_a_build_and_wait_for_no_other(compiler, tmp_path):
    builds, proceed = tmp_path / "builds", tmp_path / "proceed"
    pause = f'case "$*" in *INT8*) echo >> {builds}; while [ ! -e {proceed} ]; do sleep 0.05; done;; esac'
    code = f"""
        import signal, time
        from concurrent.futures import ThreadPoolExecutor
        signal.alarm(200)  # a hang is a failure
        with ThreadPoolExecutor(3) as pool:
            int8 = weights.quantize("int8")
            places = "input", "output"
            waiting = [pool.submit(mh.experts, x, routing, int8, weight_at=at, backend="cpu") for at in places]
            while not os.path.exists("{builds}"):
                time.sleep(0.01)
            check_experts()  # which builds a matmul of its own
            mh.swiglu(x, backend="cpu")
            assert not any(call.done() for call in waiting)
            open("{proceed}", "w").close()
        assert_close(waiting[1].result(), reference.experts(x, routing, int8))
    """
    variables = {"CC": compiler_that(pause, compiler, tmp_path), "MOE_HAL_CFLAGS": QUICK_BUILD}
    fresh_process.run(code, MOE_HAL_CACHE_DIR=tmp_path / "cache", **variables)
    assert builds.read_text() == "\n"


@pytest.mark.skipif(platform.machine() != "x86_64", reason="names x86 features")
def test_processors_with_different_features_share_a_cache_but_not_a_build(compiler, tmp_path, monkeypatch):
    # The same command line on each, as with -march=native.
    script = tmp_path / "compiler.sh"
    script.write_text(f'exec {compiler} "$@" $PROCESSOR\n')
    monkeypatch.setenv("MOE_HAL_CACHE_DIR", str(tmp_path / "cache"))
    for features, entries in ("-mno-sse4.2", 1), ("-msse4.2", 2), ("-mno-sse4.2", 2):
        monkeypatch.setenv("PROCESSOR", features)
        _library._toolchain.cache_clear()
        loaded = _library._library_or_failure.__wrapped__(f"sh {script}", f"{QUICK_BUILD} -march=x86-64", "library.c")
        assert isinstance(loaded, _library.Library), loaded
        assert len(os.listdir(tmp_path / "cache")) == entries


@pytest.mark.skipif(sys.platform != "linux", reason="other systems always load from a file")
def test_kernels_load_from_a_file_where_memory_is_refused():
    code = """
        def refuse(name):
            raise PermissionError("memfd_create")

        os.memfd_create = refuse
        check_experts()
        assert "library.so" in open("/proc/self/maps").read()
    """
    fresh_process.run(code)
