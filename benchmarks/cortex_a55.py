"""The hot loops as compiled for a Cortex-A55, and llvm-mca's cycle counts for them: make bench-arm

Numba is pointed at the other architecture, so nothing that is compiled here can run. The counts are a model: they know
the pipeline, but not the caches.
"""

import json
import os
import re
import subprocess
import tempfile
from collections.abc import Callable
from pathlib import Path

from benchmarks.timing import print_table, python
from tools.cross import aim_numba_at_the_a55

MCA = Path(__file__).parents[1] / "build/arm/llvm-mca"
GIGAHERTZ, CORES, MISPREDICTION = 1.8, 4, 8
# The article's setting. Every point is taken to be kept, which is the most work that it can be.
POINTS, PILLARS, CHANNELS = 32_000, 8_000, 64
# Guesses, for what has no modelled loop. The first is about twice the ratio of the modelled scalar loops, for Python.
SLOWER_THAN_HOST, TABLE_CYCLES, SUM_CYCLES = 8, 8, 2  # the last two for each read of a cell, and for each value


def assembly() -> dict[str, str]:
    from numba import from_dtype, types

    from pillarkit._cpu import encode, groups, voxelize
    from pillarkit.engine.kernels import chains

    def array(kind: str, dimensions: int = 1, given: bool = False):
        return types.Array(getattr(types, kind), dimensions, "C", readonly=given)

    size, floats, points = types.int64, array("float32"), array("float32", 2, given=True)
    ints, pairs = array("int32"), array("int32", 2)
    products = types.Array(from_dtype(chains.PRODUCT), 1, "C")
    signatures = {
        voxelize._locate: (
            size,
            size,
            array("float32", given=True),
            size,
            size,
            points,
            floats,
            pairs,
        ),
        voxelize._assign: (pairs, size, size, ints, size, pairs, pairs, pairs, types.UniTuple(size, 5)),
        encode.encode_linear: (
            size,
            size,
            points,
            pairs,
            ints,
            ints,
            ints,
            points,
            size,
            ints,
            types.UniTuple(size, 4),
            array("float32", 3),
            size,
            types.none,
            array("float32", 2),
            array("float32", 2),
        ),
        groups.reduce_groups: (ints, points, size, types.float64, types.boolean, array("float32", 2)),
        chains.run_products: (floats, size, array("int64", 2), products, floats),
        chains.run_byte_products: (floats, size, array("int64"), products, floats),
    }
    for function, signature in signatures.items():
        function.compile(signature)
    return {function.__name__: function.inspect_asm(function.signatures[0]) for function in signatures}


Loop = list[str]


def loops(text: str) -> list[Loop]:
    """Every path that leads back to its start, as its instructions."""
    blocks: list[Loop] = [[]]
    labels = {}
    for line in text.splitlines():
        if label := re.match(r"(\.LBB\w+):", line):
            labels[label[1]] = len(blocks)
            blocks.append([])
        elif re.match(r"\t[a-z]", line):
            blocks[-1].append(" ".join(line.split()))
            if re.match(r"\t(b|b\.\w+|cbn?z|tbn?z|ret)\b", line):
                blocks.append([])

    def successors(number: int) -> list[int]:
        last = blocks[number][-1].split() if blocks[number] else ["nop"]
        onward = [number + 1] if last[0] not in ("b", "ret") and number + 1 < len(blocks) else []
        return onward + ([labels[last[-1]]] if last[-1] in labels else [])

    found = []
    paths = [[start] for start in range(len(blocks))]
    while paths:
        path = paths.pop()
        for following in successors(path[-1]):
            if following == path[0]:
                found.append([instruction for number in path for instruction in blocks[number]])
            elif following > path[0] and following not in path and len(path) < 24:
                paths.append([*path, following])
    return found


def count(loop: Loop, pattern: str) -> int:
    return sum(bool(re.match(pattern, instruction)) for instruction in loop)


def spills(loop: Loop) -> int:
    return count(loop, r"(ld|st)u?[rp] [qds]\d.*\[sp")


def cycles(loop: Loop) -> float:
    source = re.sub(r"\.LBB\w+", "top", "top:\n" + "\n".join(loop))
    command = [MCA, "-mtriple=aarch64", "-mcpu=cortex-a55", "-iterations=100"]
    report = subprocess.run(command, input=source, capture_output=True, text=True, check=True).stdout
    return int(re.search(r"Total Cycles:\s+(\d+)", report)[1]) / 100


def shortest(text: str, wanted: Callable[[Loop], object]) -> Loop:
    return min(filter(wanted, loops(text)), key=len)


def hot_loops(code: dict[str, str]) -> dict[str, tuple[Loop, float, str]]:
    """Each loop, how many items one pass through it takes, and what an item is."""
    locate = shortest(
        code["_locate"], lambda loop: count(loop, "fdiv v") and count(loop, r"ld.*\], #64")
    )  # four points of four columns
    slot = shortest(code["_locate"], lambda loop: count(loop, "mla v") and not count(loop, "fdiv"))
    # Points that are kept take the most stores. Only a hashed grid multiplies.
    dense = [loop for loop in loops(code["_assign"]) if count(loop, "csel") and not count(loop, "mul")]
    assign = max(dense, key=lambda loop: (count(loop, "st"), -len(loop)))
    note = shortest(code["_assign"], lambda loop: count(loop, "st") >= 4 and not count(loop, "cinc|csel"))
    clear = shortest(
        code["_assign"],
        lambda loop: count(loop, "ld") and count(loop, r"str w.*lsl #2") and not count(loop, "csel|cinc"),
    )
    encoder = code["encode_linear"]
    centre = shortest(encoder, lambda loop: count(loop, "fdiv") and count(loop, r"b\.|tb|cb") == 1)
    point = shortest(encoder, lambda loop: count(loop, "fmla v") == 12)
    first_point = shortest(encoder, lambda loop: count(loop, "fmla v") == 12 and count(loop, "stp q"))
    sharing = (loop for loop in loops(encoder) if count(loop, "fmla v") >= 20 and not count(loop, "fsub"))
    shared = min(sharing, key=lambda loop: len(loop) / count(loop, "fmla v"))
    floats = shortest(code["run_products"], lambda loop: count(loop, "fmla v") >= 24)
    integers = shortest(code["run_byte_products"], lambda loop: count(loop, "sdot") >= 24)
    pool = shortest(
        code["reduce_groups"],
        lambda loop: count(loop, "ldp q") >= 2 and count(loop, "fcmgt v") >= 4 and not count(loop, "st"),
    )
    return {
        "Finding a point's cell": (locate, count(locate, "fdiv v") * 4 / 3, "point"),
        "Its place in the table": (slot, count(slot, "mla v") * 2, "point"),
        "Numbering its pillar": (assign, count(assign, "csel"), "point"),
        "Noting the pillar's cell": (note, (count(note, "stu?r") + 2 * count(note, "stp")) / 4, "pillar"),
        "Clearing the table": (clear, count(clear, "str"), "pillar"),
        "Encoder: centre": (centre, count(centre, "fdiv"), "pillar"),
        "Encoder: first point": (first_point, 1, "pillar and 16 channels"),
        "Encoder: further point": (point, 1, "point and 16 channels"),
        "Encoder: shared terms": (shared, count(shared, "fmla v") / 20, "pillar and 16 channels"),
        "Convolution, float32": (floats, count(floats, "fmla v") / 24, "96 multiply-adds"),
        "Convolution, int8": (integers, count(integers, "sdot") / 24, "384 multiply-adds"),
        "RoI-aware maximum": (pool, count(pool, "fcmgt v") / 4, "point and 16 channels"),
    }


def integer_overheads(code: dict[str, str]) -> tuple[float, float]:
    """The cycles that 6 x 16 results take beyond their inner loop: for each piece of their input, and once."""
    found = sorted((loop for loop in loops(code["run_byte_products"]) if count(loop, "sdot")), key=len)
    whole = next(loop for loop in found if count(loop, "scvtf") and count(loop, "fcvt"))
    inner, piece = cycles(found[0]), cycles(found[1])
    return piece - inner, cycles(whole) - piece


def encoder_ms(each: list[float], points: float, pillars: float, channels: int) -> tuple[float, float]:
    """The time on one core, and then that on all."""
    locate, slot, assign, note, clear, centre, first_point, point, shared = each[:9]
    each_block = (points - pillars) * point + pillars * (first_point + MISPREDICTION + shared)
    serial = points * assign + pillars * (note + clear)
    parallel = points * (locate + slot) + pillars * centre + channels // 16 * each_block
    return serial / GIGAHERTZ / 1e6, parallel / CORES / GIGAHERTZ / 1e6


def detector_rows(work: dict, each: list[float], overheads: tuple[float, float]) -> list[tuple[str, str, float]]:
    def row(name: str, products: list[dict], other_cycles: float) -> tuple[str, str, float]:
        total, multiply_adds = other_cycles, 0
        for own in products:
            groups = own["cells"] * own["width"] / 96
            multiply_adds += 96 * groups * own["depth"]
            if own["bytes"]:
                total += groups * (own["depth"] / 4 * each[10] + own["pieces"] * overheads[0] + overheads[1])
            else:
                total += groups * own["depth"] * each[9]
        return name, f"{multiply_adds / 1e6:,.0f} million multiply-adds", total / CORES / GIGAHERTZ / 1e6

    tables = TABLE_CYCLES * sum(own["cells"] * own["pieces"] for own in work["first"])
    encoder = sum(encoder_ms(each, work["points"], work["pillars"], work["channels"]))
    rows = [
        ("Encoder", f"{work['points']:,.0f} points in {work['pillars']:,.0f} pillars", encoder),
        row("First stage", work["first"], tables + SUM_CYCLES * work["summed"]),
        row(f"Second stage, {work['regions']:.0f} regions", work["second"], 0),
        ("The rest, on one core", f"{work['rest_ms']:.2f} ms on this machine", work["rest_ms"] * SLOWER_THAN_HOST),
    ]
    return [*rows, ("All", "", sum(row[2] for row in rows))]


if __name__ == "__main__":
    counted = json.loads(python("-m", "benchmarks.counted_work"))
    os.environ["NUMBA_CACHE_DIR"] = tempfile.mkdtemp()  # cached code has no assembly to show
    aim_numba_at_the_a55()
    compiled = assembly()
    rows = [
        (name, cycles(loop) / items, unit, count(loop, r".*\bv\d+\.(4s|16b)"), spills(loop))
        for name, (loop, items, unit) in hot_loops(compiled).items()
    ]
    print_table(("Loop", "Cycles", "For each", "NEON instructions", "Spills"), rows)

    cycles_each, extra = [row[1] for row in rows], integer_overheads(compiled)
    serial_ms, parallel_ms = encoder_ms(cycles_each, POINTS, PILLARS, CHANNELS)
    print(
        f"\nEncoding {POINTS:,} points at {GIGAHERTZ} GHz: {serial_ms:.2f} ms on one core "
        f"+ {parallel_ms:.2f} ms on {CORES} = {serial_ms + parallel_ms:.2f} ms\n"
        f"In int8, 6 x 16 results add {extra[0]:.0f} cycles for each piece of their input, and {extra[1]:.0f} once."
    )
    print_table(("The bundled model in int8", "Work", "ms"), detector_rows(counted, cycles_each, extra))
    assert not any(row[-1] for row in rows), "a hot loop spills vector registers"
