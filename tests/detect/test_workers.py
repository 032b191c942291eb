"""One detector under threads, forks and pickling."""

import multiprocessing
import pickle
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

import pillarkit as pk
from tests.detect.test_detector import BACKENDS, assert_identical
from tests.networks import pointpillars, scattered_points

pytestmark = pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")


@pytest.fixture(scope="module", params=BACKENDS)
def detector(request):
    return pk.Detector(pointpillars().model(), backend=request.param, threads=3, score_threshold=0.08)


def test_eight_threads_share_a_detector(detector):
    scans = [scattered_points(seed) for seed in range(8)]
    expected = [detector(scan) for scan in scans]
    with ThreadPoolExecutor(8) as pool:
        for found, wanted in zip(pool.map(detector, scans * 20), expected * 20, strict=True):
            assert_identical(found, wanted)


def test_a_child_forked_in_the_middle_of_a_scan_detects(detector):
    points, stop = scattered_points(0), threading.Event()
    expected = detector(points)

    def keep_busy():
        while not stop.is_set():
            detector(points)

    busy = threading.Thread(target=keep_busy)
    busy.start()
    try:
        for _ in range(4):
            child = multiprocessing.get_context("fork").Process(
                target=lambda: assert_identical(detector(points), expected)
            )
            child.start()
            child.join(60)
            child.kill()
            assert child.exitcode == 0
    finally:
        stop.set()
        busy.join()


def test_a_pickled_detector_keeps_its_options(detector):
    copy = pickle.loads(pickle.dumps(detector))
    assert (copy.backend, copy.threads) == (detector.backend, 3)
    assert_identical(copy(scattered_points(0)), detector(scattered_points(0)))
