"""The first stage's batches. Each depends only on the seed, the process and the step, so a run can resume exactly."""

import numpy as np
import torch

from pillarkit.torch.network import Network
from pillarkit.train import augment
from pillarkit.train.first_stage import Batch
from pillarkit.train.material import Material
from pillarkit.train.pillars import gather_pillars
from pillarkit.train.plan import Plan
from pillarkit.train.sample import Sample, visible_labels
from pillarkit.train.targets import AnchorGrid, assign


class Batches(torch.utils.data.Dataset):
    """Batches of `size` scans. `canvas` is the model's description with the grid of one example."""

    def __init__(self, plan: Plan, material: Material, size: int, seed: tuple[int, ...]) -> None:
        self._material, self._preset, self._seed = material, plan.preset, seed
        # Crops of all the scans share one canvas, a row for each scan.
        self._canvases, self._scans = (1, size) if self._preset.tiles else (size, 1)
        self.canvas = description = plan.model.description
        grid = description.grid
        self._side = augment.TILE_CELLS * grid.pillar_size[0]
        if self._preset.tiles:
            _, _, bottom, _, _, top = grid.point_range
            limits = (0, 0, bottom, self._side * self._preset.tiles, self._side * size, top)
            self.canvas = description.replace(grid=grid.replace(point_range=limits))
        rows, columns = self.canvas.grid.canvas_shape
        with torch.no_grad():
            canvas = torch.zeros(0, description.encoder.channels, rows, columns)  # only its shape is wanted
            name = description.head.class_output
            shape = Network(plan.model.network)(canvas, [name])[name].shape
        self._cells, self._anchors = rows * columns, AnchorGrid(self.canvas, shape[2], shape[3])
        self._class_kinds = self._anchors.kinds_of_size(plan.sizes)

    def __getitem__(self, step: int) -> Batch:
        rng = np.random.default_rng([*self._seed, step])
        rows, pillars = [], 0
        for number in range(self._canvases):
            sample, background = self.example(rng)
            found = gather_pillars(sample.points, self.canvas, self._preset.max_pillars)
            targets = assign(self._anchors, sample.boxes, visible_labels(sample), self._class_kinds, self._preset.paper)
            first = number * self._anchors.count
            rows.append(
                (
                    *found._replace(pillars=found.pillars + pillars, cells=found.cells + number * self._cells),
                    *targets._replace(positives=targets.positives + first, ignored=targets.ignored + first),
                    background[None],
                )
            )
            pillars += len(found.cells)
        return Batch(*(torch.from_numpy(np.concatenate(column)) for column in zip(*rows, strict=True)))

    def example(self, rng: np.random.Generator) -> tuple[Sample, np.ndarray]:
        """Points and boxes on the canvas, and `Batch.background` for them."""
        material, across = self._material, self._preset.tiles
        tiles, backgrounds = [], []
        for _ in range(self._scans):
            source = material.draw(rng)
            bank = None if source.simulated else material.bank
            sample, busy = augment.vary_scan(source.survey(), bank, rng, sector=across > 0, robust=self._preset.robust)
            if not across:
                moved = augment.move_scan(sample, rng, all_round=self.canvas.grid.point_range[0] < 0)
                return moved, source.background[None, None]
            centers = augment.choose_centers(sample, busy, across, self._side, rng)
            tiles += augment.crop_tiles(sample, centers, self._side, material.ground_z, rng)
            backgrounds.append(source.background)
        return augment.join_tiles(tiles, across, self._side), np.array(backgrounds)[:, None]
