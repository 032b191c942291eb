"""Convert the network beside this script to model.rknn. Needs rknn-toolkit2, and not pillarkit."""

import json
from pathlib import Path
from typing import Any


def check(status: int, step: str) -> None:
    if status != 0:
        raise SystemExit(f"rknn-toolkit2 failed to {step}; see its log above")


def convert(folder: Path, encoder: bool = False) -> Any:
    """Write the .rknn file, and return the toolkit, whose simulator can then run the network."""
    try:
        from rknn.api import RKNN
    except ImportError as error:
        raise SystemExit(f"Converting needs rknn-toolkit2, in an environment of its own ({error})") from None

    settings = json.loads((folder / "convert.json").read_text())
    source, result = ("encoder.onnx", "encoder.rknn") if encoder else (settings["network"], "model.rknn")
    toolkit = RKNN()
    # The label tells pillarkit how to feed the file, and lets it refuse one that was made for another model.
    check(toolkit.config(target_platform=settings["chip"], custom_string=settings["label"]), "take the settings")
    check(toolkit.load_onnx(str(folder / source)), f"read {source}")
    # An int8 network brings its own scales; a float one becomes float16.
    check(toolkit.build(do_quantization=False), "build the network")
    check(toolkit.export_rknn(str(folder / result)), "write its file")
    return toolkit


if __name__ == "__main__":
    here = Path(__file__).resolve().parent
    convert(here).release()
    if (here / "encoder.onnx").exists():
        convert(here, encoder=True).release()
