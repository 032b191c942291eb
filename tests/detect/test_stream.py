import gc
import itertools
import threading

import numpy as np
import pytest

import pillarkit as pk
from pillarkit.bench.standard_model import standard_model
from pillarkit.model import PillarGrid

WAIT = 30  # seconds; only a failing test waits this long


def scan(seed):
    return np.random.default_rng(seed).uniform((0, -5, -2, 0), (10, 5, 0, 1), (600, 4)).astype(np.float32)


@pytest.fixture(scope="module")
def model():
    grid = PillarGrid(pillar_size=(0.16, 0.16), point_range=(0, -5.12, -3, 10.24, 5.12, 1))
    return standard_model(scan(0), widths=(16, 16, 16), grid=grid)


@pytest.fixture(scope="module", params=["cpu", "onnxruntime"])
def detector(request, model):
    return pk.Detector(model, backend=request.param, threads=1)


def stream_threads():
    return [thread for thread in threading.enumerate() if thread.name == "pillarkit-stream"]


def assert_same(found, expected):
    assert len(expected)
    np.testing.assert_array_equal(found.boxes, expected.boxes)
    np.testing.assert_array_equal(found.scores, expected.scores)


def test_arrays_clouds_and_paths_come_back_in_order(detector, tmp_path):
    np.save(tmp_path / "a.npy", scan(2))
    given = [scan(0), pk.Cloud(scan(1), name="cloud"), tmp_path / "a.npy", *map(scan, range(3, 12))]
    results = list(detector.stream(given))
    assert [found.name for found in results[:3]] == ["", "cloud", "a"]
    assert len(results) == 12
    for seed, found in enumerate(results):
        assert_same(found, detector(scan(seed)))
    assert list(detector.stream([])) == []
    assert not stream_threads()


def test_a_source_may_reuse_its_buffer(detector):
    def driver():
        buffer = scan(0)
        for seed in range(8):
            buffer[:] = scan(seed)
            yield buffer

    for seed, found in enumerate(detector.stream(driver())):
        assert_same(found, detector(scan(seed)))


def test_a_result_does_not_wait_for_the_next_scan(detector):
    answered = threading.Semaphore(0)

    def sensor():
        for seed in range(3):
            yield scan(seed)
            assert answered.acquire(timeout=WAIT)

    assert len([answered.release() for _ in detector.stream(sensor())]) == 3


def test_reading_stays_a_bounded_way_ahead(detector):
    taken = []
    results = detector.stream((taken.append(n) or scan(0) for n in itertools.count()), ahead=3)
    for count, _ in enumerate(itertools.islice(results, 10), start=1):
        detector(scan(0))  # a slow consumer
        assert len(taken) <= count + 3
    results.close()


@pytest.mark.parametrize(("bad", "error"), [("missing.bin", FileNotFoundError), (np.zeros((5, 2)), ValueError)])
def test_an_error_arrives_in_its_turn(detector, bad, error):
    results = detector.stream([scan(0), bad, scan(1)])
    assert_same(next(results), detector(scan(0)))
    with pytest.raises(error):
        next(results)
    assert not stream_threads()

    _, failure, last = detector.stream([scan(0), bad, scan(1)], keep_going=True)
    assert isinstance(failure, error)
    assert_same(last, detector(scan(1)))


def test_an_error_of_the_source_is_always_raised(detector):
    def broken():
        yield scan(0)
        raise ConnectionError("unplugged")

    results = detector.stream(broken(), keep_going=True)
    next(results)
    with pytest.raises(ConnectionError, match="unplugged"):
        next(results)


def test_abandoning_leaves_no_thread_and_a_working_detector(detector):
    expected = detector(scan(1))
    for _ in detector.stream(itertools.repeat(scan(0))):
        break
    detector.stream(itertools.repeat(scan(0)))  # never started
    gc.collect()
    assert not stream_threads()
    assert_same(detector(scan(1)), expected)


@pytest.mark.parametrize("single", ["scan.bin", scan(0), pk.Cloud(scan(0))])
def test_a_single_scan_is_refused_at_once(detector, single):
    with pytest.raises(TypeError, match="iterable of scans"):
        detector.stream(single)
