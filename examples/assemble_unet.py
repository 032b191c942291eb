"""Make a model file from an encoder, an ONNX bird's-eye network and a head description.

    python examples/assemble_unet.py FOLDER unet.onnx

FOLDER holds `network.onnx`, and `encoder.npz` with `weight`, `bias` and `padding_floor`.
"""

import sys
from pathlib import Path

import numpy as np

from pillarkit.model import Encoder, EncoderLayer, Model
from pillarkit.model.presets import openpcdet_kitti


def assemble_unet(folder: Path) -> Model:
    weights = np.load(folder / "encoder.npz")
    encoder = Encoder(
        features="openpcdet",
        layers=[EncoderLayer(weight=weights["weight"], bias=weights["bias"])],
        padding_floor=weights["padding_floor"],
    )
    return Model.assemble(folder / "network.onnx", encoder=encoder, **openpcdet_kitti())


if __name__ == "__main__":
    if len(sys.argv) != 3:
        sys.exit(__doc__)
    assemble_unet(Path(sys.argv[1])).save(sys.argv[2])
