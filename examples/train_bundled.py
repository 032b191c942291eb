"""Train the two models that pillarkit ships: python examples/train_bundled.py DATA OUT [SHARE]

DATA holds the real scans, as examples/bundled_data.py describes. SHARE shortens every run, for a trial such as 0.001.
After an interruption, the same command resumes.
"""

import math
import sys
from dataclasses import replace
from pathlib import Path

from bundled_data import gather

from pillarkit.cli.train_progress import ConsoleReporter
from pillarkit.model import Licence, Model
from pillarkit.train import Options, train

PERMISSIVE = Licence(name="Apache-2.0", credit="Trained on pillarkit's simulator alone.")
BUNDLED = Licence(
    name="CC-BY-NC-SA-4.0",
    credit="Non-commercial use only. Trained on KITTI, SemanticKITTI, nuScenes, Astyx HiRes2019, aiMotive and "
    "RELLIS-3D; pillarkit's model card has the full credits.",
)
# Chosen by eye from precision and recall on real sensors. Training would choose them on its own validation scans.
THRESHOLDS = {"Car": 0.45, "Pedestrian": 0.5, "Cyclist": 0.5, "Truck": 0.4}
PROPOSAL_OVERLAP = 0.5  # lets the second stage choose among several boxes for a half-hidden car
PROPOSAL_THRESHOLD = 0.25  # a weaker proposal cannot reach a score of 0.5, and would double the second stage's time

SIMULATED = Options(steps=24_000, refine_steps=15_000, batch_size=6, rate=0.8)
REAL = Options(
    steps=40_000,
    refine_steps=45_000,
    batch_size=6,
    rate=0.5,
    simulated_share=0.5,
    teacher="bundled",
    teacher_classes=["Car", "Pedestrian", "Cyclist"],
)


def train_models(data: Path, out: Path, share: float = 1) -> None:
    if not (out / "data/unlabelled").is_dir():
        gather(data, out / "data")
    labelled, permissive = out / "data/labelled", out / "permissive.onnx"
    real = replace(REAL, start_from=permissive, drives=labelled / "drives.tsv", unlabelled=out / "data/unlabelled")
    with ConsoleReporter() as reporter:
        finished(train(None, out / "simulated", shortened(SIMULATED, share), reporter), PERMISSIVE).save(permissive)
        finished(train(labelled, out / "real", shortened(real, share), reporter), BUNDLED).save(out / "bundled.onnx")


def shortened(options: Options, share: float) -> Options:
    return replace(
        options, steps=math.ceil(options.steps * share), refine_steps=math.ceil(options.refine_steps * share)
    )


def finished(model: Model, licence: Licence) -> Model:
    refinement = model.description.refinement.replace(
        proposal_threshold=PROPOSAL_THRESHOLD, proposal_overlap=PROPOSAL_OVERLAP
    )
    return model.replace(licence=licence, refinement=refinement).with_score_threshold(THRESHOLDS)


if __name__ == "__main__":
    if len(sys.argv) not in (3, 4):
        sys.exit(__doc__)
    train_models(Path(sys.argv[1]), Path(sys.argv[2]), *map(float, sys.argv[3:]))
