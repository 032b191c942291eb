import numpy as np
import pytest

import pillarkit as pk


def pillars(seed, count, dtype=np.float32):
    rng = np.random.default_rng(seed)
    y, x = np.divmod(rng.permutation(7 * 9)[:count], 9)
    return rng.uniform(1, 99, (count, 11)).astype(dtype), np.stack([0 * y, y, x], axis=1)


def expected_canvas(features, coords, channels_last):
    canvas = np.zeros((7, 9, 11), features.dtype)
    canvas[coords[:, 1], coords[:, 2]] = features
    return canvas if channels_last else canvas.transpose(2, 0, 1)


@pytest.mark.parametrize("channels_last", [False, True])
@pytest.mark.parametrize("dtype", [np.float32, np.float16, np.int8])
@pytest.mark.parametrize("count", [0, 1, 30])
def test_equals_indexing(channels_last, dtype, count):
    features, coords = pillars(0, count, dtype)
    for cells in (coords, coords[:, 1:]):
        canvas = pk.ops.scatter(features, cells, (7, 9), channels_last=channels_last)
        np.testing.assert_array_equal(canvas, expected_canvas(features, coords, channels_last), strict=True)


@pytest.mark.parametrize("channels_last", [False, True])
def test_a_buffer_is_cleared_whole_or_only_where_told(channels_last):
    first, second = pillars(0, 30), pillars(1, 20)
    out = np.full((1, 7, 9, 11) if channels_last else (1, 11, 7, 9), 5, np.float32)
    assert pk.ops.scatter(*first, (7, 9), channels_last=channels_last, out=out) is out
    np.testing.assert_array_equal(out[0], expected_canvas(*first, channels_last))
    untouched = (out[0] == 0) & (expected_canvas(*second, channels_last) == 0)
    out[0][untouched] = -1
    pk.ops.scatter(*second, (7, 9), channels_last=channels_last, out=out, clear=first[1])
    np.testing.assert_array_equal(out[0], np.where(untouched, -1, expected_canvas(*second, channels_last)))


def test_a_batch_may_end_with_an_empty_frame():
    features, coords = pillars(0, 10)
    canvas = pk.ops.scatter(features, np.insert(coords, 0, 1, axis=1), (3, 7, 9))
    np.testing.assert_array_equal(canvas[1], expected_canvas(features, coords, False))
    assert not canvas[[0, 2]].any()


@pytest.mark.parametrize("cell", [[0, 7, 0], [0, 0, -1], [1, 0, 0], [0, 2**32, 0]])
def test_a_cell_off_the_canvas_is_refused_before_anything_is_written(cell):
    out = np.ones((1, 7, 9), np.float32)
    with pytest.raises(ValueError, match=r"coords must lie on the canvas.*in row 1"):
        pk.ops.scatter(np.ones((2, 1)), [[0, 0, 0], cell], (7, 9), out=out)
    assert out.all()


def test_a_wrong_buffer_is_refused():
    features, coords = pillars(0, 3)
    with pytest.raises(ValueError, match=r"out must have shape \(11, 7, 9\), got \(7, 9, 11\)"):
        pk.ops.scatter(features, coords, (7, 9), out=np.zeros((7, 9, 11), np.float32))
    with pytest.raises(ValueError, match="C-contiguous"):
        pk.ops.scatter(features, coords, (7, 9), out=np.zeros((11, 7, 9), np.float32, order="F"))
    with pytest.raises(TypeError, match="out must be able to hold features of float32, got int8"):
        pk.ops.scatter(features, coords, (7, 9), out=np.zeros((11, 7, 9), np.int8))
