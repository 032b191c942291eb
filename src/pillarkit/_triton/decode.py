"""From the chosen anchors of head maps to boxes and scores, in float64 as on the CPU."""

import math

import triton.language as tl

from pillarkit._triton.jit import INFINITY, block_range, inline, kernel

BLOCK = 128
_PI, _TURN = tl.constexpr(math.pi), tl.constexpr(math.tau)


@inline
def _wide(pointer, real):
    return tl.load(pointer, real, 0).to(tl.float64)


@inline
def _wrap(angle, period: tl.constexpr):
    return angle - tl.floor(angle / period) * period


@kernel
def decode(
    boxes,
    scores,
    labels,
    chosen,
    logits,
    terms,
    directions,
    anchors,
    settings,
    size: tl.int64,
    cells: tl.int32,
    columns: tl.int32,
    ANCHORS: tl.constexpr,
    CLASSES: tl.constexpr,
    PER_CLASS: tl.constexpr,
    BLOCK: tl.constexpr,
):
    """Write `size` candidates a frame: one for each of the `chosen` anchors, or for each of their classes.

    One that fails the threshold or is not finite scores -1. Maps have channels last. A row of `anchors` is a box in the
    first cell and its diagonal. `settings` are the cells' steps in x and y, the direction offset, the least logit, the
    score threshold and the largest log size.
    """
    index, frame = block_range(BLOCK), tl.program_id(1).to(tl.int64)
    real, out = index < size, frame * size + index
    number = tl.load(chosen + (out // CLASSES if PER_CLASS else out), real, 0)
    source = frame * cells * ANCHORS + number
    if PER_CLASS:
        label = index % CLASSES
        logit = _wide(logits + source * CLASSES + label, real)
        best = tl.full([BLOCK], -INFINITY, tl.float64)
        for other in tl.static_range(CLASSES):
            value = _wide(logits + source * CLASSES + other, real)
            best = tl.where(value > best, value, best)
    else:
        label, logit = index * 0, _wide(logits + source * CLASSES, real)
        for other in tl.static_range(1, CLASSES):
            value = _wide(logits + source * CLASSES + other, real)
            better = (value > logit) | (value != value)  # a NaN in any class rules the anchor out
            label, logit = tl.where(better, other, label), tl.where(better, value, logit)
        best = logit
    score, threshold = (1 / (1 + tl.exp(-logit))).to(tl.float32), tl.load(settings + 4).to(tl.float32)
    passes = (best >= tl.load(settings + 3)) & (score > threshold if PER_CLASS else score >= threshold)

    cell, anchor = number // ANCHORS, anchors + number % ANCHORS * 8
    for field in tl.static_range(7):
        value, term = tl.load(anchor + field), _wide(terms + source * 7 + field, real)
        if field < 2:
            steps = (cell % columns if field == 0 else cell // columns).to(tl.float64)
            value += steps * tl.load(settings + field) + term * tl.load(anchor + 7)
        elif field == 2:
            value += term * tl.load(anchor + 5)
        elif field < 6:
            value *= tl.exp(tl.where(term > tl.load(settings + 5), tl.load(settings + 5), term))
        else:
            value += term
            if directions is not None:
                backwards = _wide(directions + source * 2 + 1, real) > _wide(directions + source * 2, real)
                offset = tl.load(settings + 2)
                value = _wrap(value - offset, _PI) + offset + backwards.to(tl.float64) * _PI
            value = _wrap(value + _PI, _TURN) - _PI
        passes = passes & (tl.abs(value.to(tl.float32)) < INFINITY)
        tl.store(boxes + out * 7 + field, value.to(tl.float32), real)
    tl.store(scores + out, tl.where(passes, score, -1.0), real)
    tl.store(labels + out, label, real)
