"""The kernel cache under the conditions that production brings. None may cost more than a compile."""

import os
import stat
import tempfile
import threading
from concurrent.futures import ThreadPoolExecutor

import fresh_process
import pytest

from moe_hal._kit.cache import cache_dir, cached_build

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")

PRELUDE = """
import os, resource, warnings
from moe_hal._kit.cache import cached_build

def build_three_times():
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for key in "abc":
            assert cached_build("new", [key], lambda: b"x" * 10_000) == b"x" * 10_000
    (warning,) = caught
    print(warning.message)
"""


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("MOE_HAL_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


def fetch(fresh, key=("source",)):
    return cached_build("kernel", key, lambda: fresh)


def test_a_key_is_built_once_and_kept_private(cache):
    before = os.umask(0)
    try:
        assert (fetch(b"first"), fetch(b"second")) == (b"first", b"first")
    finally:
        os.umask(before)
    assert [stat.S_IMODE(path.stat().st_mode) for path in (cache, *cache.iterdir())] == [0o700, 0o600]
    assert (fetch(b"one", ["ab", "c"]), fetch(b"two", ["a", "bc"])) == (b"one", b"two")


def test_where_the_cache_is(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    for chosen, xdg, expected in (
        ("", "", ".cache/moe_hal"),
        ("", tmp_path / "x", "x/moe_hal"),
        ("~/mine", "/x", "mine"),
    ):
        monkeypatch.setenv("MOE_HAL_CACHE_DIR", chosen)
        monkeypatch.setenv("XDG_CACHE_HOME", str(xdg))
        assert cache_dir() == tmp_path / expected


def replace_with_link(entry):
    entry.rename(entry.parent.parent / "elsewhere")
    entry.symlink_to(entry.parent.parent / "elsewhere")


@pytest.mark.parametrize(
    "damage",
    [
        lambda entry: entry.write_bytes(b""),
        lambda entry: entry.write_bytes(entry.read_bytes()[:-1]),
        lambda entry: entry.write_bytes(entry.read_bytes()[:-1] + b"?"),
        lambda entry: entry.write_bytes(bytes(entry.stat().st_size)),
        lambda entry: entry.chmod(0o666),
        lambda entry: (entry.unlink(), os.mkfifo(entry)),
        lambda entry: (entry.unlink(), entry.parent.rmdir()),
        replace_with_link,
    ],
    ids=["empty", "truncated", "changed", "zeroed", "writable by others", "a pipe", "deleted", "a link"],
)
def test_a_damaged_entry_is_built_again_and_mended(cache, damage):
    fetch(b"first")
    damage(next(cache.iterdir()))
    assert (fetch(b"second"), fetch(b"third")) == (b"second", b"second")


def test_one_key_never_gets_the_entry_of_another(cache):
    fetch(b"first")
    (entry,) = cache.iterdir()
    fetch(b"other", ["other source"])
    (other,) = set(cache.iterdir()) - {entry}
    other.replace(entry)
    assert fetch(b"second") == b"second"


def test_deleting_the_cache_during_a_build_is_harmless(cache):
    assert cached_build("kernel", ["source"], lambda: cache.rmdir() or b"first") == b"first"
    assert (fetch(b"second"), fetch(b"third")) == (b"second", b"second")


def test_a_failed_build_raises_its_own_error_and_stores_nothing(cache):
    def build():
        raise FileNotFoundError("the compiler")

    with pytest.raises(FileNotFoundError, match="the compiler"):
        cached_build("kernel", ["source"], build)
    assert os.listdir(cache) == []


@pytest.mark.parametrize("mode", [0o770, 0o707, 0o1777])
def test_a_cache_that_others_can_write_is_neither_read_nor_written(cache, mode):
    fetch(b"planted")
    cache.chmod(mode)
    with pytest.warns(RuntimeWarning, match="other users can write to it.*MOE_HAL_CACHE_DIR") as caught:
        assert (fetch(b"fresh"), fetch(b"new", ["new"])) == (b"fresh", b"new")
    assert len(caught) == len(os.listdir(cache)) == 1


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can give a file away")
def test_what_another_user_owns_is_not_trusted(cache):
    fetch(b"planted")
    os.chown(next(cache.iterdir()), 12345, -1)
    assert fetch(b"mended") == b"mended"
    os.chown(cache, 12345, -1)
    with pytest.warns(RuntimeWarning, match="belongs to another user"):
        assert fetch(b"fresh") == b"fresh"


def test_a_file_in_place_of_the_cache(cache):
    cache.touch()
    with pytest.warns(RuntimeWarning, match="cannot keep compiled kernels"):
        assert fetch(b"fresh") == b"fresh"


def test_a_read_only_cache_still_serves_what_it_has():
    code = """
        folder = os.environ["MOE_HAL_CACHE_DIR"]
        cached_build("old", [], lambda: b"shipped")
        os.chmod(os.path.join(folder, *os.listdir(folder)), 0o444)
        os.chmod(folder, 0o555)
        if os.geteuid() == 0:  # whom permissions do not bind
            os.setuid(65534)
        assert cached_build("old", [], lambda: b"rebuilt") == b"shipped"
        build_three_times()
    """
    with tempfile.TemporaryDirectory() as folder:  # pytest's own folders are closed to other users
        assert "Permission denied" in fresh_process.run(code, prelude=PRELUDE, MOE_HAL_CACHE_DIR=folder)


def test_a_full_cache_keeps_no_half_written_entry(cache):
    code = """
        resource.setrlimit(resource.RLIMIT_FSIZE, (1000, 1000))  # writes now fail part way, as on a full disk
        build_three_times()
    """
    assert "File too large" in fresh_process.run(code, prelude=PRELUDE)
    assert os.listdir(cache) == []


def test_a_process_killed_while_writing_is_cleaned_up_after(cache):
    code = """
        os.replace = lambda *args, **kwargs: os.kill(os.getpid(), 9)
        cached_build("kernel", ["source"], lambda: b"never published")
    """
    victim = fresh_process.start(code, prelude=PRELUDE)
    victim.communicate()
    (partial,) = cache.iterdir()
    assert fetch(b"fresh") == b"fresh"
    assert partial.exists(), "a recent one may belong to a live process"
    os.utime(partial, (0, 0))
    fetch(b"other", ["other source"])
    assert not partial.exists()


def test_threads_that_race_all_get_whole_entries(cache):
    barrier, binary = threading.Barrier(8), os.urandom(1 << 20)

    def race(_):
        barrier.wait()
        return all(fetch(binary, [str(key)]) == binary for key in range(5))

    with ThreadPoolExecutor(8) as pool:
        assert all(pool.map(race, range(8)))
    assert len(os.listdir(cache)) == 5
