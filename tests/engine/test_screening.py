"""The int8 bound on the class logits must never be below them, and so must never change a candidate."""

import numpy as np
import pytest

from pillarkit.engine import SparseEngine, screening
from tests.engine.test_engine import EVERYTHING, assert_dense_results, pillars
from tests.networks import Network


@pytest.fixture(autouse=True)
def on_every_cpu(monkeypatch):
    monkeypatch.setattr(screening, "PAYS", True)


def wide_tail(seed, uneven=False):
    net = Network(seed=seed)
    fine = net.unit("canvas", 70, stride=2)
    coarse = net.unit(fine, 128, stride=2)
    if uneven:  # a few channels are far larger than the rest, which is the worst for one scale in each cell
        coarse = net.relu(net.concat(net.conv(coarse, 3, 1, gain=300), net.conv(coarse, 125, 1)))
        coarse = net.relu(net.conv(coarse, 128, 1, gain=0.1))
    wide = [net.relu(net.norm(net.up(source, 120, side, side))) for source, side in ((fine, 1), (coarse, 2))]
    net.heads(net.concat(*wide, net.unit(fine, 16)))
    return net.model(48, 40)


@pytest.mark.parametrize(("seed", "uneven"), [(0, False), (1, False), (2, True)])
@pytest.mark.parametrize("size", [1e-6, 1, 1e5])
def test_the_bound_is_never_below_the_logits(seed, uneven, size):
    model = wide_tail(seed, uneven)
    features, coords = pillars(model, 0.02, seed)
    with SparseEngine(model).run(features * np.float32(size), coords, 2) as heads:
        cells, logits = heads.candidates(EVERYTHING)
        bounds = heads._sum_terms(heads._plan.steps[heads._plan.score_steps], cells)[:, : logits.shape[1]]
    assert (bounds > logits).all()
    assert np.median(bounds - logits) < max(np.abs(logits).max(), 1) / 4


def test_candidates_are_those_found_without_the_bound(monkeypatch):
    model = wide_tail(3)
    assert_dense_results(model)
    screened = SparseEngine(model)
    monkeypatch.setattr(screening, "PAYS", False)
    plain = SparseEngine(model)
    assert screened._plan.exact_scores
    assert not plain._plan.exact_scores
    for occupancy in (0.3, 0.01, 0):
        scan = pillars(model, occupancy)
        with screened.run(*scan, 2) as ours, plain.run(*scan, 1) as expected:
            for limit in np.quantile(expected.candidates(EVERYTHING)[1].max(axis=1), [0.3, 0.9, 0.99, 1]).tolist():
                cells, logits = expected.candidates(limit)
                np.testing.assert_equal(ours.candidates(limit), (cells, logits))
                np.testing.assert_array_equal(ours.regression(cells), expected.regression(cells))


@pytest.mark.parametrize("rank", [1, 5, 40])
def test_the_spectral_norm_is_bounded_closely(rank):
    rng = np.random.default_rng(rank)
    weight = (rng.normal(size=(2, 2, 70, rank)) @ rng.normal(size=(rank, 40))).astype(np.float32)
    exact = np.linalg.norm(weight, 2, axis=(2, 3)).max()
    assert exact <= screening._spectral_norm(weight) < 1.2 * exact
