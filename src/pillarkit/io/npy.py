"""NumPy's ``.npy`` files."""

import dataclasses
import tokenize
from pathlib import Path

import numpy as np

from pillarkit._cloud import Cloud, as_cloud

_MOST_COLUMNS = 64


def read_npy(path: Path) -> Cloud:
    try:
        # Mapping checks the header against the file's size before anything is allocated, and never unpickles.
        array: np.ndarray = np.lib.format.open_memmap(path, mode="r")
    except (ValueError, OverflowError, SyntaxError, tokenize.TokenError) as error:
        raise ValueError(
            f"expected a whole .npy array of numbers, but its {path.stat().st_size:,} bytes are cut short, damaged "
            f"or something else ({' '.join(str(error).split())})"
        ) from None
    if array.ndim == 3 and array.dtype.names is None:  # an organised cloud
        array = array.reshape(-1, array.shape[2])
    if array.ndim == 2 and array.dtype.names is None and array.shape[1] > _MOST_COLUMNS:
        raise ValueError(f"expected a row for each point, got shape {array.shape}; is the array transposed?")
    cloud = as_cloud(array)
    return dataclasses.replace(cloud, points=np.array(cloud.points))
