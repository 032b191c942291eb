import numpy as np
import pytest

from pillarkit.simulate import simulate_scan
from pillarkit.simulate.solids import Lidar, Solid, Thing
from pillarkit.simulate.things import ROAD_USERS


def in_box_frame(points, box):
    flat = ((points[:, 0] - box[0]) + 1j * (points[:, 1] - box[1])) * np.exp(-1j * box[6])
    return np.stack([flat.real, flat.imag, points[:, 2] - box[2]], axis=1)


def test_a_street_looks_like_a_64_beam_scan():
    scene = simulate_scan(0)
    assert scene.points.dtype == scene.boxes.dtype == np.float32
    assert 110_000 < len(scene.points) < 125_000
    assert 0 <= scene.points[:, 3].min() < scene.points[:, 3].max() <= 1
    assert {"Car", "Pedestrian", "Cyclist"} <= set(scene.names)
    for box in scene.boxes:
        assert (np.abs(in_box_frame(scene.points, box)) < box[3:6] / 2 + 0.1).all(axis=1).sum() >= 5


def test_a_seed_fixes_the_scan():
    first, again, other = (simulate_scan(seed, beams=8) for seed in (3, 3, 4))
    np.testing.assert_array_equal(first.points, again.points)
    assert not np.array_equal(first.boxes, other.boxes)


@pytest.mark.parametrize("height", [0.3, 2.5])
def test_the_ground_lies_at_the_mount_height(height):
    scene = simulate_scan(1, beams=16, height=height)
    assert np.quantile(scene.points[:, 2], 0.05) == pytest.approx(-height, abs=0.03)
    np.testing.assert_allclose(scene.boxes[:, 2] - scene.boxes[:, 5] / 2, -height, atol=0.13)


def test_a_room_is_closed_and_has_no_road_users():
    scene = simulate_scan(2, beams=16, height=0.8, elevation=(-15, 15), place="room")
    assert scene.boxes.shape == (0, 7)
    assert len(scene.points) > 0.98 * 16 * 1920
    assert np.abs(scene.points[:, :2]).max() < 16


@pytest.mark.parametrize("place", [(6, 0, -1), (-5, 0.2, -1), (0.5, -1.9, -1), (0, 0, -3.5)])
def test_rays_meet_a_box_where_the_slab_method_says(place):
    lidar, size, yaw = Lidar(32, 360, (-60, 20)), np.array([4, 2, 2]), 0.3
    hits = lidar.cast(Thing([Solid((0, 0, 1), size)], size), place, yaw, np.random.default_rng(0))
    origin = in_box_frame(np.zeros((1, 3)), [place[0], place[1], place[2] + 1, *size, yaw])
    directions = in_box_frame(lidar.directions, [0, 0, 0, *size, yaw])
    with np.errstate(divide="ignore"):
        faces = np.stack([(side * size / 2 - origin) / directions for side in (-1, 1)])
    enter, leave = faces.min(axis=0).max(axis=1), faces.max(axis=0).min(axis=1)
    expected = np.flatnonzero((enter > 0) & (enter < leave))
    assert len(expected) > 50
    np.testing.assert_array_equal(hits.rays, expected)
    np.testing.assert_allclose(hits.distances, enter[expected], rtol=1e-4)


@pytest.mark.parametrize("name", ROAD_USERS)
def test_road_users_fill_their_labels(name):
    lidar, rng = Lidar(96, 2000, (-20, 20)), np.random.default_rng(0)
    for yaw in np.linspace(0, 6, 8):
        thing = ROAD_USERS[name](rng)
        hits = lidar.cast(thing, (12, 0, -1.7), yaw, rng)
        points = lidar.directions[hits.rays] * hits.distances[:, None]
        local = in_box_frame(points, [12, 0, thing.size[2] / 2 - 1.7, *thing.size, yaw])
        assert (np.abs(local) < np.array(thing.size) / 2 + 0.12).all()
        assert np.ptp(local[:, 2]) > 0.8 * thing.size[2]


@pytest.mark.parametrize(
    "option", [{"beams": 0}, {"height": -1}, {"height": np.nan}, {"elevation": (5, -5)}, {"place": "moon"}]
)
def test_bad_options_are_named(option):
    with pytest.raises(ValueError, match=next(iter(option))):
        simulate_scan(**option)
