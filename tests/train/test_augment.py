from types import SimpleNamespace

import numpy as np
import pytest

from pillarkit import Cloud, ops
from pillarkit.train import augment
from pillarkit.train.paste import Bank, cut_out_objects
from pillarkit.train.sample import Sample, Survey, count_points
from pillarkit.train.teacher import label_scan


def survey(scene):
    return Survey(scene.points, scene.boxes, np.zeros(len(scene.boxes), int), 0.0)


def marked(scene):
    """The scene with each point's box number in place of its intensity, and as that box's label."""
    points = scene.points.copy()
    points[:, 3] = ops.points_in_boxes(points, scene.boxes * [1, 1, 1, 0.9, 0.9, 0.9, 1])
    return Sample(points, scene.boxes, np.arange(len(scene.boxes)))


def assert_points_kept_their_boxes(sample):
    inside = ops.points_in_boxes(sample.points, sample.boxes, all_boxes=True)
    own = (sample.points[:, 3:4] == sample.labels) & (sample.labels >= 0)
    assert own.sum() > 20
    assert inside[own].mean() > 0.98  # a tilt moves points, but boxes stay level


@pytest.mark.parametrize("seed", range(6))
def test_boxes_move_with_their_points(scenes, seed):
    sample, rng = marked(scenes[seed]), np.random.default_rng(seed)
    assert_points_kept_their_boxes(augment.move_scan(sample, rng, all_round=True))
    nearest = sample.boxes[np.hypot(*sample.boxes[:, :2].T).argsort()[:3], :2]
    for tile in augment.crop_tiles(sample, nearest + 1, 16, -1.73, rng):
        assert np.abs(tile.points[:, :2]).max() < 8
        assert_points_kept_their_boxes(tile)


def test_beams_are_told_apart_in_any_order(scenes):
    points = scenes[0].points
    for given in (points, np.random.default_rng(0).permutation(points)):
        found = Survey(given, np.empty((0, 7)), np.empty(0, int), 0.0).sample.points
        elevations = np.degrees(np.arctan2(found[:, 2], np.hypot(found[:, 0], found[:, 1])))
        spreads = [np.ptp(elevations[found[:, -1] == beam]) for beam in np.unique(found[:, -1])]
        assert len(spreads) >= 32
        assert max(spreads) < 0.1


@pytest.mark.parametrize("reshape", [False, True])
def test_pasted_objects_stand_free_on_the_ground_and_cast_shadows(scenes, reshape):
    bank = Bank(
        [([cutout for scene in scenes[1:] for cutout in cut_out_objects(survey(scene).sample, 1)], 60)], reshape
    )
    scan, rng = survey(scenes[0]), np.random.default_rng(0)
    before = scan.sample.points.copy()
    pasted = bank.paste(scan.sample, scan.is_obstacle, scan.free_spots, rng)
    added = pasted.boxes[len(scan.sample.boxes) :]
    assert len(added) >= 5
    np.testing.assert_array_equal(scan.sample.points, before)
    assert not np.triu(ops.iou_bev(pasted.boxes, pasted.boxes), 1).any()
    np.testing.assert_allclose(added[:, 2] - added[:, 5] / 2, -1.7, atol=0.3)
    known = set(map(bytes, before))
    is_old = np.array([bytes(row) in known for row in pasted.points])
    assert (ops.points_in_boxes(pasted.points[~is_old], added, margin=0.15) >= 0).mean() > 0.97
    assert count_points(before, added).max() <= 10
    assert is_old.sum() < len(before) - 0.3 * (~is_old).sum()


@pytest.mark.parametrize("count", [0, 1, 50])
def test_scans_with_next_to_nothing_pass(scenes, count):
    bank = Bank([(list(cut_out_objects(survey(scenes[1]).sample, 1)), 10)], True)
    scan, rng = Survey(scenes[0].points[:count], np.empty((0, 7)), np.empty(0, int), 0.0), np.random.default_rng(0)
    sample, busy = augment.vary_scan(scan, bank, rng, sector=True, robust=True)
    tiles = augment.crop_tiles(sample, augment.choose_centers(sample, busy, 3, 16, rng), 16, -1.73, rng)
    assert len(tiles) == 3
    assert augment.join_tiles(tiles, 3, 16).points.shape[1] == 5


def test_a_teacher_that_looks_ahead_labels_all_round(scenes):
    """This one reads each box off two marker points, at its centre and one metre ahead."""
    boxes = scenes[0].boxes[np.hypot(*scenes[0].boxes[:, :2].T) > 5]
    ahead = boxes[:, :3] + np.column_stack([np.cos(boxes[:, 6]), np.sin(boxes[:, 6]), 0 * boxes[:, 6]])
    numbers = np.arange(len(boxes))
    points = np.concatenate([scenes[0].points, np.c_[boxes[:, :3], 100 + numbers], np.c_[ahead, 200 + numbers]])

    def teacher(cloud):
        view = cloud.points
        assert (view[:, 0] > 0).all()
        marks = {int(row[3]): row[:3] for row in view[view[:, 3] > 2]}
        seen = [
            (n, marks[100 + n], marks[200 + n] - marks[100 + n]) for n in numbers if {100 + n, 200 + n} <= set(marks)
        ]
        found = np.array([[*at, *boxes[n, 3:6], np.arctan2(way[1], way[0])] for n, at, way in seen]).reshape(-1, 7)
        return SimpleNamespace(boxes=found, scores=np.full(len(found), 0.8), names=np.full(len(found), "Car"))

    found = label_scan(teacher, Cloud(points), mirrors=True)
    overlaps = ops.iou_3d(boxes, found.boxes)
    assert len(found) == len(boxes)
    assert overlaps.max(axis=1).min() > 0.999
    np.testing.assert_allclose(np.cos(found.boxes[overlaps.argmax(axis=1), 6] - boxes[:, 6]), 1, atol=1e-4)
    np.testing.assert_allclose(found.scores, 0.8)
