"""Runs the products of a chain of convolutions over small dense maps, for the second stage's network."""

import numpy as np

from pillarkit._cpu.jit import kernel
from pillarkit._cpu.simd import load, store_bytes
from pillarkit.engine.kernels.layout import GROUP, ROWS
from pillarkit.engine.kernels.product import multiply, multiply_bytes

# Each product has one row in its table for each cell of each map.
PRODUCT = np.dtype(
    [
        ("first", "i8"),  # where its part of the table starts
        ("cells", "i8"),  # of one map
        ("matrix", "i8"),
        ("depth", "i8"),  # in the arena's elements; for bytes, that of each piece
        ("width", "i8"),
        ("pieces", "i8"),  # for bytes: the rows of the kernel, or 0 to round floats to bytes with no product
        ("bias", "i8"),  # for bytes; the scales follow it
        ("packed", "i8"),  # for bytes: whether the result is bytes too
        ("floor", "f4"),
    ],
    align=True,
)


@kernel
def run_products(arena: np.ndarray, maps: int, table: np.ndarray, products: np.ndarray, weights: np.ndarray) -> None:
    """Run float products one after another. `table` is as `multiply` takes it."""
    for number in range(len(products)):
        own = products[number]
        rows = -(-maps * own.cells // ROWS) * ROWS  # whole groups, or `multiply` would write to the shared table
        multiply(arena, table[own.first :], rows, weights, own.matrix, own.depth, own.width, own.floor)


@kernel
def run_byte_products(
    arena: np.ndarray, maps: int, table: np.ndarray, products: np.ndarray, weights: np.ndarray
) -> None:
    """Run integer products one after another. `table` is as `multiply_bytes` takes it."""
    for number in range(len(products)):
        own = products[number]
        rows, places = -(-maps * own.cells // ROWS) * ROWS, table[own.first :]
        if own.pieces:
            sizes = own.pieces, own.depth
            multiply_bytes(
                arena, places, rows, *sizes, weights, own.matrix, own.width, own.bias, own.floor, own.packed != 0
            )
            continue
        for row in range(rows):
            for channel in range(0, own.width, GROUP):
                values = load(arena, places[2 * row + 1] + channel, GROUP)
                store_bytes(arena, places[2 * row] + channel // 4, values * load(arena, own.bias + channel, GROUP))
