import json
import tarfile

import numpy as np
import pytest

from pillarkit.evaluation import evaluate, evaluate_frames, pairs, plot_curves
from pillarkit.io.kitti import KittiLabels, LidarLabels
from tests.evaluation import reference


def crowded_frame(rng, count, names):
    """Objects on a coarse lattice, so that they contest each other, tie, and sit exactly on the limits."""
    corner = rng.integers(0, 3, (count, 2)) * 5.0
    sides = np.column_stack([np.full(count, 50), rng.choice([20, 25, 30, 40, 45, 50], count)])
    boxes = np.array([0, 1.6, 20, 4, 1.5, 1.8, 0]) + rng.normal(0, [0.3, 0.1, 0.2, 0.1, 0.1, 0.1, 0.1], (count, 7))
    return KittiLabels(
        rng.choice(names, count),
        rng.choice([0, 0, 0, 0.15, 0.3, 0.6], count),
        rng.choice([0, 0, 0, 1, 2, 3], count),
        rng.uniform(-3, 3, count),
        np.hstack([corner, corner + sides]),
        boxes,
        rng.integers(0, 20, count) / 20,
    )


def lidar_frame(xs, scores=None, name="Pallet", yaw=0.0):
    boxes = np.array([[x, 0, 0, 1, 1, 1, yaw] for x in xs]).reshape(-1, 7)
    return LidarLabels(boxes, np.array([name] * len(xs), str), np.array(scores or [1.0] * len(xs)))


@pytest.mark.parametrize(("seed", "frames"), [(0, 25), (1, 50), (2, 200)])
def test_curves_equal_the_frame_by_frame_rules(seed, frames, monkeypatch):
    monkeypatch.setattr(pairs, "_CHUNK", 16)
    rng = np.random.default_rng(seed)
    names = ["Car", "Car", "car", "Car", "Pedestrian", "Van", "Person_sitting", "DontCare"]
    truth = [crowded_frame(rng, rng.integers(0, 9), names) for _ in range(frames)]
    found = [crowded_frame(rng, rng.integers(0, 12), names[:6]) for _ in range(frames)]
    report = evaluate_frames(truth, found)
    assert report.ap("Car", "3d", "hard", overlap="loose") > 0
    for name, overlap in ("Car", "strict"), ("Car", "loose"), ("Pedestrian", "strict"):
        ours = report.curves[name][overlap]
        for index, level in enumerate(reference.LEVELS):
            for metric in "bbox", "bev", "3d":
                expected = reference.curves(truth, found, name, level, metric, report.iou[name][overlap][metric])
                np.testing.assert_allclose(ours[metric][index], expected[0], atol=1e-12)
                if metric == "bbox":
                    np.testing.assert_allclose(ours["aos"][index], expected[1], atol=1e-12)


def test_mmdetection3d_case(shared):
    (case,) = json.loads((shared / "peers/cases/mmdet3d_kitti_eval.json").read_text())["cases"]

    def frame(anno):
        columns = [np.array(anno[key]) for key in ("name", "truncated", "occluded", "alpha", "bbox")]
        boxes = np.column_stack([anno["location"], anno["dimensions"], anno["rotation_y"]])
        return KittiLabels(*columns, boxes, np.array(anno.get("score", [1] * len(boxes))))

    figures = evaluate_frames(*(map(frame, case["inputs"][side]) for side in ("gt_annos", "dt_annos"))).to_dict()
    for key, expected in case["expected"].items():
        by_class, metric = figures["R" + key[3:5]], key[6:]
        ours = [[by_class[name][o][metric] for o in ("strict", "loose")] for name in case["parameters"]["classes"]]
        np.testing.assert_allclose(np.swapaxes(ours, 1, 2), expected, **case["tolerance"])


@pytest.fixture(scope="module")
def split(shared, tmp_path_factory):
    folder = tmp_path_factory.mktemp("split")
    for name in "label_2", "detections":
        with tarfile.open(shared / f"peers/kitti_eval/{name}.tar.xz") as archive:
            archive.extractall(folder, filter="data")
    return folder / "label_2", folder / "detections"


def test_openpcdet_results_on_the_validation_split(shared, split):
    report = evaluate(*split, ids=shared / "peers/kitti_eval/ids.txt")
    figures, expected = report.to_dict(), json.loads((shared / "peers/kitti_eval/expected.json").read_text())
    assert (report.frames, report.detections, report.notes) == (expected["frames"], expected["detections"], ())
    for recall in "R11", "R40":
        for name, overlaps in expected[recall].items():
            for overlap, metrics in overlaps.items():
                assert figures[recall][name][overlap].keys() == metrics.keys()
                for metric, values in metrics.items():
                    np.testing.assert_allclose(figures[recall][name][overlap][metric], values, atol=1e-6)


@pytest.mark.parametrize("mode", ["kitti", "lidar"])
def test_a_full_split_scores_100_against_itself(split, mode):
    report = evaluate(split[0], split[0], mode=mode)
    assert len(report.classes) == {"kitti": 3, "lidar": 8}[mode]
    for overlaps in report.curves.values():
        for metrics in overlaps.values():
            np.testing.assert_allclose(list(metrics.values()), 1)


@pytest.mark.parametrize("count", [1, 7, 40, 41, 3000])
def test_lidar_mode_gives_a_perfect_result_100_on_any_number_of_labels(count):
    labels = lidar_frame(range(0, 2 * count, 2))
    found = lidar_frame(range(0, 2 * count, 2), np.linspace(0.1, 1, count).tolist())
    report = evaluate_frames([labels], [found])
    assert (report.mode, report.objects, report.notes) == ("lidar", {"Pallet": [count]}, ())
    assert report.ap("Pallet") == report.ap("Pallet", "bev", recall="R11") == 100


def test_lidar_mode_by_hand():
    # Best first: a hit, its duplicate, a hit that faces backwards, one at IoU 1/3; the last label is missed.
    labels = [lidar_frame([0, 5]), lidar_frame([0]), lidar_frame([0])]
    found = [lidar_frame([0, 0, 5.5], [0.9, 0.8, 0.6]), lidar_frame([0], [0.7], "PALLET", np.pi), lidar_frame([])]
    report = evaluate_frames(labels, found)
    assert report.ap("Pallet") == pytest.approx(25 + 25 * 2 / 3)
    assert report.ap("Pallet", "aos") == pytest.approx(25 + 25 / 3)
    assert report.ap("Pallet", overlap="loose") == pytest.approx(25 + 50 * 3 / 4)
    assert evaluate_frames(labels, found, iou={"pallet": 0.3}).ap("Pallet") == report.ap("Pallet", overlap="loose")


@pytest.mark.parametrize(
    ("found", "note"),
    [
        (lidar_frame([0], name="Car"), "Pallet scored 0, having no detections. The detections name Car."),
        (lidar_frame([]), "There are none at all"),
        (lidar_frame([50]), "same frames, axes and units"),
    ],
)
def test_a_zero_is_explained(found, note):
    report = evaluate_frames([lidar_frame([0])], [found])
    assert report.ap("Pallet") == 0
    assert note in str(report)


@pytest.mark.parametrize(
    ("found", "options", "message"),
    [
        ([], {}, "detections must have an entry for each of the 1 frames"),
        ([lidar_frame([np.nan])], {}, r"detections\[0\].boxes must be finite"),
        ([lidar_frame([0], [np.nan])], {}, r"detections\[0\].scores must be finite"),
        ([np.zeros((1, 7))], {}, "boxes, scores and names"),
        ([lidar_frame([0])], {"mode": "kitti"}, "needs image boxes"),
        ([lidar_frame([0])], {"iou": 50}, "iou must be from 0 to 1"),
        ([lidar_frame([0])], {"iou": {"Palet": 0.5}}, "iou must name classes that are scored"),
        ([lidar_frame([0])], {"classes": "Pallet"}, "classes must be a list"),
    ],
)
def test_bad_arguments(found, options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        evaluate_frames([lidar_frame([0])], found, **options)


def test_plot_draws_the_curve_where_it_belongs():
    report = evaluate_frames([lidar_frame([0, 5])], [lidar_frame([0, 9], [0.5, 0.9])])  # precision 0.5 to recall 0.5
    panel = np.asarray(plot_curves(report))[68:279, 56:337]
    blue = (np.abs(panel.astype(int) - (0, 0x72, 0xB2)) < 30).all(axis=2)
    assert abs(blue[:, 70].argmax() - 105) <= 1
    assert blue[:, 210].argmax() >= 209
