"""KITTI's average precision as the benchmark describes it: frame by frame and threshold by threshold."""

import math

import numpy as np

from pillarkit import ops

LEVELS = [(40, 0, 0.15), (25, 1, 0.3), (25, 2, 0.5)]
NEIGHBOUR = {"car": "van", "pedestrian": "person_sitting"}


def rectangle_overlap(a, b, over_b=False):
    width, height = min(a[2], b[2]) - max(a[0], b[0]), min(a[3], b[3]) - max(a[1], b[1])
    if width <= 0 or height <= 0:
        return 0
    area_a, area_b = (a[2] - a[0]) * (a[3] - a[1]), (b[2] - b[0]) * (b[3] - b[1])
    return width * height / (area_b if over_b else area_a + area_b - width * height)


def overlaps(truth, found, metric):
    if metric == "bbox":
        return [[rectangle_overlap(a, b) for b in found.image_boxes] for a in truth.image_boxes]
    a, b = (
        np.reshape([(x, z, h / 2 - y, length, w, h, -r) for x, y, z, length, h, w, r in side.camera_boxes], (-1, 7))
        for side in (truth, found)
    )
    return (ops.iou_bev if metric == "bev" else ops.iou_3d)(a, b).tolist()


def roles(truth, found, name, level):
    """Row number to True (counted) or False (neutral), for the labels and for the detections."""
    height, occlusion, truncation = level
    labels, detections = {}, {}
    for i, (_, top, _, bottom) in enumerate(truth.image_boxes):
        if truth.names[i].lower() == name:
            labels[i] = bottom - top > height and truth.occluded[i] <= occlusion and truth.truncated[i] <= truncation
        elif truth.names[i].lower() == NEIGHBOUR.get(name):
            labels[i] = False
    for j, (_, top, _, bottom) in enumerate(found.image_boxes):
        if abs(bottom - top) < height or found.names[j].lower() == name:
            detections[j] = abs(bottom - top) >= height
    return labels, detections


def match(labels, free, overlap, limit, merit):
    """The pairs that labels take, in order; taken detections leave `free`."""
    pairs = []
    for i in labels:
        if candidates := [(merit(i, j), -j) for j in free if overlap[i][j] > limit]:
            j = -max(candidates)[1]
            if free.pop(j) and labels[i]:
                pairs.append((i, j))
    return pairs


def first_pass(truth, found, labels, detections, overlap, limit):
    return [found.scores[j] for _, j in match(labels, dict(detections), overlap, limit, lambda _, j: found.scores[j])]


def count(truth, found, labels, detections, overlap, limit, threshold, metric):
    free = {j: counted for j, counted in detections.items() if found.scores[j] >= threshold}
    pairs = match(labels, free, overlap, limit, lambda i, j: overlap[i][j] if detections[j] else 0)
    regions = truth.image_boxes[truth.names == "DontCare"] if metric == "bbox" else []
    false = sum(
        counted and not any(rectangle_overlap(region, found.image_boxes[j], True) > limit for region in regions)
        for j, counted in free.items()
    )
    return len(pairs), sum((1 + math.cos(truth.alpha[i] - found.alpha[j])) / 2 for i, j in pairs), false


def curves(truths, founds, name, level, metric, limit):
    """Precision and orientation similarity, [2, 41]."""
    frames = [
        (truth, found, *roles(truth, found, name.lower(), level), overlaps(truth, found, metric), limit)
        for truth, found in zip(truths, founds, strict=True)
    ]
    total = sum(sum(frame[2].values()) for frame in frames)
    scores = sorted((score for frame in frames for score in first_pass(*frame)), reverse=True)
    thresholds, recall = [], 0.0
    for k, score in enumerate(scores):
        if k == len(scores) - 1 or not (k + 2) / total - recall < recall - (k + 1) / total:
            thresholds.append(score)
            recall += 1 / 40
    out = np.zeros((2, 41))
    for slot, threshold in enumerate(thresholds):
        true, similarity, false = np.sum([count(*frame, threshold, metric) for frame in frames], axis=0)
        out[:, slot] = np.array([true, similarity]) / max(true + false, 1)
    return np.array([[row[slot:].max() for slot in range(41)] for row in out])
