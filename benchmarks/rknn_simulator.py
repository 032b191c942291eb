"""rknn-toolkit2's simulator as a pillarkit runtime.

The toolkit needs an environment of its own, so this file is also the script that runs there.
"""

import runpy
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

_DONE = "simulator: done"


class Simulator:
    """Converts an export with its own convert.py. The simulator runs only networks built in the same process."""

    def __init__(self, python: str, folder: Path, description) -> None:
        from pillarkit.detect.backends.rknn import input_format

        self._scratch = tempfile.TemporaryDirectory()
        self._exchange = Path(self._scratch.name, "tensors.npz")
        command = [python, "-I", __file__, folder.resolve(), self._exchange]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
        self._process = subprocess.Popen(command, text=True, **pipes)
        self._wait()
        self.input_format = input_format(folder / "model.rknn", description)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._process.communicate()
        self._scratch.cleanup()

    def run(self, canvas):
        np.savez(self._exchange, canvas)
        print(file=self._process.stdin, flush=True)
        self._wait()
        with np.load(self._exchange) as outputs:
            return list(outputs.values())

    def _wait(self):
        log = []
        for line in self._process.stdout:
            if _DONE in line:
                return
            log.append(line)
        raise RuntimeError("the simulator stopped:\n" + "".join(log[-40:]))


def _serve(folder: Path, exchange: Path) -> None:
    toolkit = runpy.run_path(str(folder / "convert.py"))["convert"](folder)
    if toolkit.init_runtime() != 0:
        sys.exit("the simulator did not start")
    print(_DONE, flush=True)
    for _ in sys.stdin:
        with np.load(exchange) as inputs:
            canvas = inputs["arr_0"]
        np.savez(exchange, *toolkit.inference([canvas], data_format="nhwc"))
        print(_DONE, flush=True)


if __name__ == "__main__":
    _serve(*map(Path, sys.argv[1:]))
