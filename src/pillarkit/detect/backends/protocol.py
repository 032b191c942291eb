"""What the decoder asks of a backend, and the answer of any runtime that computes whole maps."""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import Protocol

import numpy as np

from pillarkit.model import Description


class Heads(Protocol):
    """One scan's head maps. A cell is ``row * columns + column``."""

    shape: tuple[int, int]

    def candidates(self, least_logit: float) -> tuple[np.ndarray, np.ndarray]:
        """The cells with a class logit of at least `least_logit`, ascending, and all the logits of each."""

    def regression(self, cells: np.ndarray) -> np.ndarray:
        """The box channels, then the direction channels, of each of the distinct `cells`."""


class Backend(Protocol):
    def run(self, features: np.ndarray, coords: np.ndarray, threads: int) -> AbstractContextManager[Heads]:
        """Run the network on encoded pillars. The heads stay valid inside the block."""


class DenseHeads:
    """Heads from the network's outputs, ``[1, channels, rows, columns]`` in the order class, box, direction."""

    def __init__(self, outputs: Sequence[np.ndarray], description: Description) -> None:
        sides = outputs[0].shape[2:]
        expected = [(1, channels, *sides) for channels in description.output_channels.values()]
        if len(sides) != 2 or [output.shape for output in outputs] != expected:
            raise ValueError(f"the network's outputs must have shapes {expected}, got {[o.shape for o in outputs]}")
        self.shape = (sides[0], sides[1])
        self._logits, *self._others = (output.reshape(output.shape[1], -1) for output in outputs)
        self._best = np.empty(self._logits.shape[1], self._logits.dtype)
        self._marks = np.empty(self._best.shape, np.bool_)

    def candidates(self, least_logit: float) -> tuple[np.ndarray, np.ndarray]:
        np.fmax.reduce(self._logits, axis=0, out=self._best)
        cells = np.flatnonzero(np.greater_equal(self._best, least_logit, out=self._marks))
        return cells, self._logits[:, cells].T

    def regression(self, cells: np.ndarray) -> np.ndarray:
        return np.concatenate([output[:, cells] for output in self._others]).T
