"""What a run trains: a new model from a preset, or one from a file, with a head for the data's classes."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from pillarkit.core.features import expand_layout
from pillarkit.io.kitti import class_key
from pillarkit.io.labels import KITTI_NAMES, LidarLabels
from pillarkit.model import AnchorHead, CenterHead, Description, Encoder, EncoderLayer, Model, TrainedSensor
from pillarkit.model.heads import AnyHead
from pillarkit.model.networks import NetworkBuilder
from pillarkit.train.class_change import ClassChange
from pillarkit.train.objectives import OBJECTIVES, Objective
from pillarkit.train.options import Options
from pillarkit.train.presets import PLAIN_FEATURES, PRESETS, Preset
from pillarkit.train.sample import BACKGROUND, IGNORED

GROUND_Z = -1.73  # scans are shifted to this, as the detector shifts them
_CROP_MULTIPLE = 8  # pillars; the bundled network's largest stride
_CROP_SIZES = (8, 100)  # metres
_ALL_ROUND_PILLARS = 150_000
_USUAL_SIZES = {
    "car": (3.9, 1.6, 1.56),
    "van": (5.1, 1.9, 2.2),
    "truck": (9.0, 2.5, 3.2),
    "pedestrian": (0.8, 0.6, 1.73),
    "cyclist": (1.76, 0.6, 1.73),
    "bus": (10.5, 2.9, 3.5),
    "trailer": (12.3, 2.9, 3.9),
    "construction_vehicle": (6.4, 2.9, 3.2),
    "motorcycle": (2.1, 0.8, 1.5),
    "bicycle": (1.7, 0.6, 1.3),
    "barrier": (0.5, 2.5, 1.0),
    "traffic_cone": (0.4, 0.4, 1.1),
}


@dataclass(frozen=True, eq=False)
class Setup:
    """The model that a run starts from, and its recipe.

    Attributes:
        sizes: ``[classes, 3]``, each class's usual size.
        fresh: Whether the model is untrained.
        is_known: For each class, whether the model has been trained on it.
        is_stand_in: Whether the model has only the shapes of the one that a resumed run started from.
    """

    model: Model
    preset: Preset
    sizes: np.ndarray
    fresh: bool
    is_known: np.ndarray
    is_stand_in: bool = False

    @property
    def objective(self) -> type[Objective]:
        return OBJECTIVES[self.preset.objective]

    @property
    def ground_z(self) -> float:
        ground_z = self.model.description.sensor.ground_z
        return GROUND_Z if ground_z is None else ground_z

    def labels_of(self, names: Sequence[str] | np.ndarray) -> np.ndarray:
        return _labels_of(names, self.model.description.classes, self.preset.aliases)


def make_setup(
    labels: LidarLabels, options: Options, start: Model | None, presets: Mapping[str, Preset] = PRESETS
) -> Setup:
    """Choose the classes and the recipe, and build or adapt the model. `start` is the model to fine-tune."""
    refinement = start.description.refinement if start else None
    if (start and start.is_quantized and options.steps != 0) or (refinement and refinement.is_quantized):
        raise ValueError(f"{options.start_from}: this model is quantized; fine-tune the one that it was made from")
    preset = presets[options.preset or "bundled"] if start is None else _recipe_for(start.description)
    classes = _choose_classes(labels, options.classes, start.description.classes if start else preset.classes)
    numbers = _labels_of(labels.names, classes, preset.aliases)
    if not (numbers >= 0).any():
        found = ", ".join(np.unique(labels.names).tolist()) or "no labels at all"
        raise ValueError(f"expected labels of {', '.join(classes)} to train on, found {found}")
    counts = np.bincount(numbers[numbers >= 0], minlength=len(classes))
    sizes, objective = _class_sizes(classes, labels.boxes, numbers), OBJECTIVES[preset.objective]
    old_numbers = _labels_of(classes, start.description.classes if start else (), {})
    if start is None:
        model = _new_model(preset, classes, objective.new_head(classes, sizes, counts, GROUND_Z), options.seed)
    elif classes == start.description.classes:
        model = start
    else:
        ground = start.description.sensor.ground_z
        ground = float(np.median(labels.boxes[:, 2] - labels.boxes[:, 5] / 2)) if ground is None else ground
        parents = np.where(old_numbers >= 0, old_numbers, _most_alike(sizes, start.description.classes))
        change = ClassChange(classes, sizes, counts, parents, old_numbers >= 0, ground, options.seed)
        model = objective.with_classes(start, change)
    model = _over_range(model.replace(objective=preset.objective), labels, options.point_range)
    preset = _with_crop_size(preset, options.crop_size, model.description.grid.pillar_size[0])
    return Setup(model, preset, sizes, fresh=start is None, is_known=old_numbers >= 0)


def _recipe_for(description: Description) -> Preset:
    """Choose the preset whose recipe suits a trained model. Files of format 1 name no objective."""
    if not isinstance(description.head, AnchorHead):
        name = "center-heatmap" if isinstance(description.head, CenterHead) else "grouped-iou-match"
        return replace(PRESETS["standard"], objective=name, max_pillars=_ALL_ROUND_PILLARS)
    has_plain_features = description.encoder.features == PLAIN_FEATURES
    objective = description.objective or ("centre-distance" if has_plain_features else "iou-match")
    if objective not in OBJECTIVES:
        raise ValueError(f"expected a model with the objective {' or '.join(OBJECTIVES)}, got {objective!r}")
    if objective == "centre-distance":
        return PRESETS["bundled"]
    pillars = _ALL_ROUND_PILLARS if description.grid.point_range[0] < 0 else PRESETS["standard"].max_pillars
    return replace(PRESETS["standard"], objective=objective, max_pillars=pillars)


def _with_crop_size(preset: Preset, metres: float | None, pillar_size: float) -> Preset:
    if metres is None:
        return preset
    if not preset.crop_cells:
        raise ValueError("crop_size needs the bundled preset's network, since the others train on whole scans")
    if not _CROP_SIZES[0] <= metres <= _CROP_SIZES[1]:
        raise ValueError(f"crop_size must be from {_CROP_SIZES[0]} to {_CROP_SIZES[1]} metres, got {metres}")
    return replace(preset, crop_cells=round(metres / pillar_size / _CROP_MULTIPLE) * _CROP_MULTIPLE)


def _most_alike(sizes: np.ndarray, classes: Sequence[str]) -> np.ndarray:
    """Find the class whose usual size is nearest to each of `sizes`."""
    usual = np.array([_USUAL_SIZES.get(class_key(name), _USUAL_SIZES["car"]) for name in classes])
    return np.abs(np.log(sizes[:, None] / usual)).sum(axis=2).argmin(axis=1)


def _class_sizes(classes: Sequence[str], boxes: np.ndarray, numbers: np.ndarray) -> np.ndarray:
    """Give the median size of each class's labels. A class with none gets its usual size, or that of the others."""
    overall = np.median(boxes[numbers >= 0, 3:6], axis=0)
    sizes = np.array([_USUAL_SIZES.get(class_key(name), overall) for name in classes], float)
    for number in np.unique(numbers[numbers >= 0]):
        sizes[number] = np.median(boxes[numbers == number, 3:6], axis=0)
    return sizes


def _over_range(model: Model, labels: LidarLabels, asked: Sequence[float] | None) -> Model:
    if asked is not None:
        return model.with_range(asked)
    low_x, low_y, _, high_x, high_y, _ = model.description.grid.point_range
    if low_x >= 0 and np.mean(labels.boxes[:, 0] < -2) > 0.1:  # the labels go all round, so the range must
        return model.with_range((-high_x, low_y, high_x, high_y))
    return model


def _choose_classes(labels: LidarLabels, asked: Sequence[str] | None, usual: tuple[str, ...]) -> tuple[str, ...]:
    found = Counter(labels.names.tolist())
    if asked is not None:
        known = {class_key(name) for name in (*found, *usual)}
        if unknown := [name for name in asked if class_key(name) not in known]:
            raise ValueError(f"classes must be among the labels' {', '.join(sorted(found))}, got {unknown[0]!r}")
        return tuple(asked)
    if (found.keys() <= KITTI_NAMES and set(usual) <= KITTI_NAMES) or found.keys() <= set(usual):
        return usual
    spellings = {class_key(name): name for name, _ in reversed(found.most_common())}
    return tuple(sorted(spellings.values()))


def _labels_of(names: Sequence[str] | np.ndarray, classes: Sequence[str], aliases: Mapping[str, str]) -> np.ndarray:
    """Number names by their class, whatever their letter case. Others are background, but ``Misc`` is ignored."""
    numbers = {class_key(name): number for number, name in enumerate(classes)}
    others = {class_key(name): numbers.get(class_key(meant), BACKGROUND) for name, meant in aliases.items()}
    table = {"misc": IGNORED} | others | numbers
    return np.array([table.get(class_key(name), BACKGROUND) for name in names], np.intp)


def _new_model(preset: Preset, classes: tuple[str, ...], head: AnyHead, seed: int) -> Model:
    features = expand_layout(preset.features, preset.point_fields)
    weight = np.random.default_rng(seed).normal(0, 1, (preset.channels, len(features)))
    encoder = Encoder(
        point_fields=preset.point_fields,
        features=features,
        layers=(EncoderLayer(weight=weight.tolist(), bias=(0.0,) * preset.channels),),
        padding_floor=None if preset.pads_pillars else (0.0,) * preset.channels,
    )
    sensor = TrainedSensor(ground_z=GROUND_Z, intensity_max=1.0 if "intensity" in preset.point_fields else None)
    description = Description(
        classes=classes, grid=preset.grid, encoder=encoder, head=head, selection=preset.selection, sensor=sensor
    )
    graph = NetworkBuilder(preset.channels, seed)
    return Model.assemble(graph.heads(preset.backbone(graph), description.output_channels), **dict(description))
