"""Runs an execution plan on scans."""

import contextlib
import ctypes
import sys
from collections.abc import Iterator

import numpy as np

from pillarkit._cpu.blocks import untouched_zeros
from pillarkit._cpu.threads import run_range, run_shares
from pillarkit.engine.graph import read_heads
from pillarkit.engine.heads import split_heads
from pillarkit.engine.kernels import run
from pillarkit.engine.kernels.layout import EMPTY_SPAN, GROUP, MARGIN, MAX_BLOCK, ScanMemory, ThreadMemory
from pillarkit.engine.plan import ExecutionPlan
from pillarkit.engine.screening import upper_bounds
from pillarkit.model import Model

_NO_CELLS = np.empty(0, np.int64)
_CELLS_PER_THREAD = 20_000  # for marking
_CANDIDATES_PER_THREAD = 32


class SparseEngine:
    """A model's network, compiled for its grid. Any number of threads may run scans on it at once.

    Raises:
        UnsupportedGraphError: The network has an operator, or a form of one, that the engine does not run.
    """

    def __init__(self, model: Model) -> None:
        self._plan = _plan_for(model)
        _return_freed_memory()
        workspace = Workspace(self._plan, threads=1)
        workspace.compute_backgrounds()
        self._plan.background_peak = workspace.background_peak()
        self._idle = [workspace]

    @contextlib.contextmanager
    def run(self, features: np.ndarray, coords: np.ndarray, threads: int) -> Iterator["Workspace"]:
        """Run the network up to the class logits on encoded pillars. The heads can be read inside the block."""
        # Each caller takes a workspace, since a fork could leave a lock held. An interrupted one is dropped.
        try:
            workspace = self._idle.pop()
        except IndexError:
            workspace = None
        if workspace is None or workspace.threads != threads:
            workspace = Workspace(self._plan, threads)
        workspace.run_body(features, coords)
        yield workspace
        self._idle.append(workspace)


def _plan_for(model: Model) -> ExecutionPlan:
    score_terms, branches = split_heads(*read_heads(model))
    return ExecutionPlan(score_terms, branches, upper_bounds(score_terms))


def _return_freed_memory() -> None:
    """Planning frees copies of the weights, which glibc would keep for the life of the process."""
    if sys.platform == "linux" and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        trim(0)


class Workspace:
    """The memory for one scan at a time. After a run, the scan's head outputs are read from it."""

    def __init__(self, plan: ExecutionPlan, threads: int) -> None:
        self._plan, self.threads = plan, threads
        head = plan.steps[plan.score_steps.start]
        self.shape = (int(head["height"]), int(head["width"]))
        self._memory = ScanMemory(
            arena=untouched_zeros(plan.rows * GROUP + threads * plan.scratch_size, np.float32),
            maps=untouched_zeros(len(plan.tables.background), np.int32),
            spans=np.full((plan.span_count, 2), EMPTY_SPAN, np.int32),
            items=untouched_zeros(2 * plan.item_count, np.int32).reshape(-1, 2),
            counts=np.zeros(len(plan.tables.phases), np.int64),
            counters=np.zeros((len(plan.steps), 1 + threads, run.COUNTER_SPACING), np.int64),
        )
        self._arena, self._index, self._spans = self._memory[:3]
        self._arena[: len(plan.constants)] = plan.constants
        self._index[plan.background_cells] = plan.tables.background[plan.background_cells]
        self._placed = np.empty((0, 3), np.int32)
        self._marks = np.zeros(self.shape, np.bool_)
        self._padding = np.full(head["channels"], -np.inf, np.float32)
        self._padding[: plan.score_channels] = 0
        self._private = [
            ThreadMemory(
                plan.rows * GROUP + thread * plan.scratch_size,
                np.empty((MAX_BLOCK + 1, 3), np.int64),
                np.empty(MAX_BLOCK * (1 + plan.most_pieces), np.int64),
            )
            for thread in range(threads)
        ]

    def _run(self, first: int, stop: int, cells: np.ndarray | None, threads: int) -> None:
        self._memory.counters.fill(0)
        work = (first, stop, _NO_CELLS if cells is None else cells, cells is not None)
        shared = (threads, self._plan.tables, self._memory)
        run_shares(lambda thread: run.run_steps(*work, thread, *shared, self._private[thread]), threads)

    def compute_backgrounds(self) -> None:
        plan = self._plan
        for number, (first_row, cells) in enumerate(plan.examples, start=1):
            self._run(number, number + 1, cells, threads=1)
            step = plan.steps[number]
            rows = self._arena[step["first_row"] * GROUP :][: len(cells) * step["row_size"]]
            for store in (plan.constants, self._arena):
                store[first_row * GROUP :][: len(rows)] = rows
            self._run(number, number + 1, _NO_CELLS, threads=1)  # its rows are about to be reused

    def background_peak(self) -> float:
        """Return an upper bound on the class logits of an empty scan."""
        plan, peaks = self._plan, []
        for number in range(plan.score_steps.start, plan.score_steps.stop):
            (first_row, cells), size = plan.examples[number - 1], plan.steps[number]["row_size"]
            peaks.append(plan.constants[first_row * GROUP :][: len(cells) * size].reshape(-1, size).max(axis=0))
        return float(np.max(sum(peaks, self._padding)))

    def _place(self, features: np.ndarray, coords: np.ndarray) -> None:
        scratch = self._private[0].scratch
        run.place_pillars(self._plan.steps, features, coords, self._placed, *self._memory[:3], scratch)
        self._placed = coords.copy()

    def run_body(self, features: np.ndarray, coords: np.ndarray) -> None:
        self._place(features, coords)
        self._run(1, self._plan.score_steps.stop, None, self.threads)

    def active_rows(self, features: np.ndarray, coords: np.ndarray) -> Iterator[np.ndarray]:
        """Run a float plan step by step, and yield each map's active cells. They are valid until the next step."""
        self._place(features, coords)
        for number, step in enumerate(self._plan.steps):
            if number:
                self._run(number, number + 1, None, self.threads)
            cells = self._index[step["map"] :][: step["height"] * (step["width"] + 2 * MARGIN)]
            size = np.count_nonzero(cells >= step["first_active"]) * step["channels"]
            yield self._arena[step["first_row"] * GROUP :][:size].reshape(-1, step["channels"])

    def background_sample(self, number: int) -> np.ndarray:
        """Return the values of some evenly spread cells of a float step's map for an empty scan."""
        step = self._plan.steps[number]
        y, x = (np.linspace(0, step[side] - 1, 23).astype(int) for side in ("height", "width"))
        rows = self._plan.tables.background[step["map"] + y[:, None] * (step["width"] + 2 * MARGIN) + x]
        return self._arena[rows.reshape(-1, 1) * GROUP + np.arange(step["channels"])]

    def candidates(self, min_logit: float) -> tuple[np.ndarray, np.ndarray]:
        """Return the cells (y * width + x) with a class logit of at least `min_logit`, and all their logits."""
        terms = self._plan.steps[self._plan.score_steps]
        everywhere = min_logit <= self._plan.background_peak
        arguments = (terms, self._arena, self._index, self._spans, everywhere, self._padding, min_logit, self._marks)
        run_range(
            run.mark_cells, self.shape[0], *arguments, grain=_CELLS_PER_THREAD // self.shape[1], threads=self.threads
        )
        cells = np.flatnonzero(self._marks)
        self._marks.reshape(-1)[cells] = False
        logits = self.logits(cells)
        if self._plan.exact_scores is None:
            return cells, logits
        passes = (logits >= np.float32(min_logit)).any(axis=1)
        return cells[passes], logits[passes]

    def logits(self, cells: np.ndarray) -> np.ndarray:
        plan, exact = self._plan, self._plan.exact_scores
        if exact:
            self._run_near(cells, exact.steps.start, exact.steps.stop)
        return self._sum_terms(plan.steps[exact.terms if exact else plan.score_steps], cells)[:, : plan.score_channels]

    def regression(self, cells: np.ndarray, columns: slice = slice(None)) -> np.ndarray:
        """Compute a run of `columns` of the concatenated box outputs at `cells`. Only their branches are run."""
        plan = self._plan
        start, stop, _ = columns.indices(plan.box_channels)
        branches = [branch for branch in plan.branches if start < branch.columns.stop and branch.columns.start < stop]
        self._run_near(cells, branches[0].steps.start, branches[-1].steps.stop)
        sums = [self._sum_terms(plan.steps[branch.terms], cells)[:, : len(branch.columns)] for branch in branches]
        first = branches[0].columns.start
        return np.concatenate(sums, axis=1)[:, start - first : stop - first]

    def _run_near(self, cells: np.ndarray, first: int, stop: int) -> None:
        work = len(cells) * (2 * int(self._plan.steps["radius"][first]) + 1) ** 2
        self._run(first, stop, cells, min(self.threads, work // _CANDIDATES_PER_THREAD + 1))

    def _sum_terms(self, terms: np.ndarray, cells: np.ndarray) -> np.ndarray:
        values = np.empty((len(cells), terms[0]["channels"]), np.float32)
        run.sum_terms(terms, self._arena, self._index, cells, values)
        return values
