"""A job on a real Ray cluster that listens on loopback and contacts nothing else."""

import contextlib
import os
import secrets
import shutil
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil
import pytest

import pillarkit as pk
from pillarkit.batch import Job
from tests.batch.small import contents, scan, small_model, write_scans
from tests.io import writers

PATIENCE = 240  # seconds
# The alarm ends the cluster even if the tests are killed: Ray's processes die with the one that started them.
RAY = f"import signal; signal.alarm({2 * PATIENCE}); from ray.scripts.scripts import main; main()"


def wait_for(condition, process, log):
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert process.poll() is None, log.read_text()
        assert time.monotonic() < deadline, log.read_text()
        time.sleep(0.01)


@pytest.fixture
def cluster():
    """Its address, the environment for its clients, and the process that all its others descend from."""
    home = Path(tempfile.mkdtemp(prefix="ray"))  # short, for the sockets in it
    # Without this file Ray asks cloud metadata addresses where it runs, even with usage statistics off.
    (home / "ray_bootstrap_config.yaml").write_text("{}")
    environment = {name: value for name, value in os.environ.items() if not name.startswith(("RAY_", "TPU_"))} | {
        "HOME": str(home),
        "PYTHONPATH": os.pathsep.join(str(Path(path).absolute()) for path in sys.path),
        "RAY_AUTH_MODE": "token",
        "RAY_AUTH_TOKEN": secrets.token_hex(),
        "RAY_TMPDIR": str(home),
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_USAGE_STATS_REPORT_URL": "nowhere",  # or it reports that they are off
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # or it swaps 127.0.0.1 for the address that leads to the internet
    }
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    options = (
        f"start --head --block --node-ip-address 127.0.0.1 --port {port} --include-dashboard false --no-monitor "
        "--disable-usage-stats --num-cpus 2 --num-gpus 0 --object-store-memory 100000000 "
        "--dashboard-agent-listen-port 0 --min-worker-port 0 --max-worker-port 0"
    )
    with (home / "log").open("w") as log:
        command = [sys.executable, "-u", "-c", RAY, *options.split(), "--resources", '{"TPU": 0}']
        head = psutil.Popen(command, env=environment, stdout=log, stderr=log, start_new_session=True)
    try:
        wait_for(lambda: "Ray runtime started" in (home / "log").read_text(), head, home / "log")
        yield f"127.0.0.1:{port}", environment, head
    finally:
        started = [head, *head.children(recursive=True)] if head.poll() is None else []
        for process in started:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
        psutil.wait_procs(started, timeout=5)
        shutil.rmtree(home, ignore_errors=True)


def workers(head):
    found = []
    for process in head.children(recursive=True):
        with contextlib.suppress(psutil.Error):
            found += [process] * ("MapWorker" in " ".join(process.cmdline()))
    return found


@pytest.mark.slow
def test_a_cluster_that_loses_a_worker_writes_the_same_files(cluster, tmp_path):
    address, environment, head = cluster
    scans = write_scans(tmp_path / "scans", [0, 1, 2, 3] * 100)
    (scans / "000007.bin").write_bytes(b"bad")
    writers.recording("mcap", scans / "drive", [writers.as_records(scan(number % 3)) for number in range(150)])
    small_model().save(tmp_path / "model.onnx")
    local = Job(pk.Detector(tmp_path / "model.onnx"), scans, tmp_path / "local", format="parquet")
    assert sum(result.error is None for result in local.run()) == 549

    options = f"detect scans -m model.onnx -o remote --format parquet --ray {address}"
    command = [sys.executable, "-m", "pillarkit", *options.split()]
    with (tmp_path / "log").open("w") as log:
        job = subprocess.Popen(command, cwd=tmp_path, env=environment, stdout=subprocess.PIPE, stderr=log)
    try:
        wait_for((tmp_path / "remote/.scans/000000.json").exists, job, tmp_path / "log")
        first, _ = workers(head)
        first.kill()
        assert len(list((tmp_path / "remote/.scans").iterdir())) < 400
        assert (job.communicate(timeout=PATIENCE)[0], job.returncode) == (b"", 1)
    finally:
        job.kill()
        job.wait()
    assert (tmp_path / "log").read_text().endswith("1 of 550 scans failed: scans/000007.bin\n")
    assert contents(tmp_path / "remote") == contents(tmp_path / "local")
    sockets = [each for process in head.children(recursive=True) for each in listening(process)]
    assert sockets
    assert {address.removeprefix("::ffff:") for address in sockets} <= {"127.0.0.1", "::1"}


def test_an_address_where_nothing_listens_fails_at_once(tmp_path):
    job = Job(pk.Detector(small_model()), write_scans(tmp_path, [0]))
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        with pytest.raises(OSError, match="no Ray cluster answers"):
            next(job.run(ray=f"127.0.0.1:{closed.getsockname()[1]}"))


def listening(process):
    with contextlib.suppress(psutil.Error):
        return [each.laddr.ip for each in process.net_connections("tcp") if each.status == psutil.CONN_LISTEN]
    return []
