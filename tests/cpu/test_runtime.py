"""The compile cache and the thread pool."""

import os
import subprocess
import sys
import threading

import pytest

from pillarkit._cpu.threads import run_range, run_shares

KERNEL = """
from callee import step
from pillarkit._cpu.jit import kernel

@kernel
def add(value):
    return value + step()
"""
CALLEE = "from pillarkit._cpu.jit import inline\n\n@inline\ndef step():\n    return {}\n"


@pytest.fixture
def run(tmp_path):
    (tmp_path / "caller.py").write_text(KERNEL)
    (tmp_path / "callee.py").write_text(CALLEE.format(1))

    def run(script="import caller; print(caller.add(10))", **variables):
        paths = os.pathsep.join([str(tmp_path), *sys.path])
        environment = {name: value for name, value in os.environ.items() if name != "NUMBA_CACHE_DIR"}
        environment |= {"PYTHONPATH": paths, "PYTHONDONTWRITEBYTECODE": "1", **variables}
        done = subprocess.run(
            [sys.executable, "-c", script], env=environment, capture_output=True, text=True, timeout=120
        )
        assert done.returncode == 0, done.stderr
        return done.stdout.strip(), "compiling" in done.stderr

    return run


def test_the_cache_is_used_until_it_is_damaged_or_stale(run, tmp_path):
    assert run() == ("11", True)
    assert run() == ("11", False)
    for file in tmp_path.glob("__pycache__/*.nb?"):
        file.write_bytes(file.read_bytes()[:20])
    assert run() == ("11", True)
    assert run() == ("11", False)
    (tmp_path / "callee.py").write_text(CALLEE.format(2))
    assert run() == ("12", True)


def test_kernels_run_with_nowhere_to_cache_them(run, tmp_path):
    (tmp_path / "__pycache__").touch()
    assert run(XDG_CACHE_HOME=str(tmp_path / "__pycache__"))[0] == "11"


def test_a_child_forked_during_a_compile_can_compile(run):
    script = """
import os, threading, time, caller
from numba.core.compiler_lock import global_compiler_lock
held = threading.Event()
def compile_slowly():
    with global_compiler_lock:
        held.set()
        time.sleep(0.3)
threading.Thread(target=compile_slowly).start()
held.wait()
if os.fork() == 0:
    print(caller.add(10), flush=True)
    os._exit(0)
os.wait()
"""
    assert run(script)[0] == "11"


@pytest.mark.parametrize(("count", "shares"), [(0, 1), (19, 1), (35, 3), (1000, 5)])
def test_a_range_is_covered_once(count, shares):
    spans = []
    run_range(lambda start, stop: spans.append(range(start, stop)), count, grain=10, threads=5)
    assert len(spans) == shares
    assert sorted(item for span in spans for item in span) == list(range(count))


def test_shares_run_side_by_side():
    barrier, threads = threading.Barrier(4, timeout=30), set()
    run_shares(lambda share: (barrier.wait(), threads.add(threading.get_ident())), 4)
    assert len(threads) == 4


def test_an_error_in_any_share_reaches_the_caller():
    with pytest.raises(ZeroDivisionError):
        run_shares(lambda share: 1 / (share - 2), 4)


def test_kernels_are_read_from_a_folder_that_cannot_be_written(run):
    assert run() == ("11", True)
    # Permission bits do not stop root, so refuse Numba's trial write instead.
    script = """
import tempfile
def refuse(*args, **options): raise PermissionError
tempfile.TemporaryFile = refuse
import caller; print(caller.add(10))
"""
    assert run(script) == ("11", False)
