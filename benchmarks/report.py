"""Measure every table of the performance pages again, and redraw the README's chart: make bench

Name sections to redo only those. Each table stands between ``<!-- name -->`` and ``<!-- end -->``.
"""

import importlib.util
import os
import platform
import re
import subprocess
import sys
import time
from importlib.metadata import version
from pathlib import Path

from llvmlite.binding import get_host_cpu_name
from PIL import Image, ImageDraw, ImageFont

import pillarkit as pk
from pillarkit._cpu.target import UNIT
from pillarkit.core.files import write_atomically
from pillarkit.precompile import precompile
from pillarkit.viz import save_picture

ROOT = Path(__file__).parents[1]
PAGES = tuple(
    ROOT / f"docs/{name}.md" for name in ("performance", "performance-tools", "performance-operators", "sensors")
)
CHART = ROOT / "docs/images/speed.png"
PACKAGES = ("numba", "numpy", "ml_dtypes", "openvino", "onnxruntime", "torch", "spconv", "shapely", "matplotlib")
CPU_INFO = Path("/proc/cpuinfo")
AVX2 = {"NUMBA_CPU_NAME": "haswell", "NUMBA_CPU_FEATURES": "+avx,+avx2,+fma,+f16c", "ONEDNN_MAX_CPU_ISA": "AVX2"}
SECTIONS = {
    "detection": (["detection"], {}),
    "centerpoint": (["centerpoint"], {}),
    "headline": (["quantized", "speed"], {}),
    "int8-accuracy": (["quantized", "accuracy"], {}),
    "avx2": (["quantized", "speed", "openvino"], AVX2),
    "scenes": (["scenes"], {}),
    "pillars": (["pillars"], {}),
    "latency": (["latency", "tail"], {}),
    "serial": (["latency", "serial"], {}),
    "workflows": (["workflows"], {}),
    "footprint": (["footprint"], {}),
    "start": (["commands", "start"], {}),
    "many": (["commands", "detect"], {}),
    "commands": (["commands", "others"], {}),
    "reading": (["reading"], {}),
    "tools": (["tools"], {}),
    "scoring": (["scoring"], {}),
    "training": (["training"], {}),
    "host": (["deployment", "host"], {}),
    "stream": (["deployment", "stream"], {}),
    "operators": (["operators"], {}),
    "mmcv": (["boxes", "mmcv"], {}),
    "nms": (["boxes", "nms"], {}),
    "parta2": (["pooling", "parta2"], {}),
    "parta2-threads": (["pooling", "parta2", "--threads", "2"], {}),
    "pooling-matrix": (["pooling", "matrix", "--dtypes", "float32", "--channels", "64"], {}),
    "pooling-large": (["pooling", "large"], {}),
    "sparse-conv": (["sparse_conv"], {}),
}
# Each bar's label, and the section and the start of the row whose first ratio it shows.
BARS = (
    ("PointPillars, camera view, float32", "headline", r"Standard, camera view \| float32"),
    ("PointPillars, full scan, float32", "detection", "Standard, full"),
    ("PointPillars, every cell occupied", "detection", "Standard, every"),
    ("A U-Net, camera view, float32", "detection", "U-Net"),
    ("PointPillars, camera view, both in int8", "headline", r"Standard, camera view \| int8"),
    ("PointPillars, float32, both on AVX2", "avx2", r"Standard, camera view \| float32"),
)


def machine() -> str:
    packages = ", ".join(f"{name} {version(name)}" for name in PACKAGES)
    model = re.search(r"model name\s*: (.*)", CPU_INFO.read_text()) if CPU_INFO.exists() else None
    cpu = f"{model[1] if model else platform.machine()} (`{get_host_cpu_name()}`, {UNIT.name})"
    return (
        f"{pk.get_num_threads()} cores of {cpu}, {platform.system()}, Python {platform.python_version()},\n{packages}."
    )


def measure(section: str) -> str:
    (module, *arguments), variables = SECTIONS[section]
    # A forced OpenBLAS core would slow the NumPy peer.
    environment = {name: value for name, value in os.environ.items() if not name.startswith("OPENBLAS_")} | variables
    command = [sys.executable, "-m", f"benchmarks.{module}", *arguments]
    output = subprocess.run(command, cwd=ROOT, env=environment, check=True, stdout=subprocess.PIPE, text=True).stdout
    return "\n".join(line for line in output.splitlines() if not line or line.startswith("|")).strip()


def block(section: str) -> re.Pattern[str]:
    return re.compile(rf"(?<=<!-- {section} -->\n).*?(?=<!-- end -->)", re.DOTALL)


def replace(page: str, section: str, text: str) -> str:
    return block(section).sub(lambda _: f"{text}\n", page, count=1)


def draw_chart(page: str) -> Image.Image:
    ratios = [
        float(re.search(rf"\| {row}.*?\(([\d.]+)x\)", block(section).search(page)[0])[1]) for _, section, row in BARS
    ]
    left, step, ink = 560, 62, (36, 41, 47)
    chart = Image.new("RGB", (1500, 170 + step * len(BARS)), "white")
    draw, font, scale = ImageDraw.Draw(chart), ImageFont.load_default(27), 820 / max(ratios)
    title = f"The whole detector against OpenVINO on the network alone, {pk.get_num_threads()} cores"
    draw.text((30, 45), title, ink, ImageFont.load_default(32), anchor="lm")
    for number, ((label, _, _), ratio) in enumerate(zip(BARS, ratios, strict=True)):
        y = 125 + step * number
        draw.text((left - 20, y), label, ink, font, anchor="rm")
        draw.rectangle((left, y - 20, left + ratio * scale, y + 20), (46, 160, 96))
        draw.text((left + ratio * scale + 14, y), f"{ratio}x", ink, font, anchor="lm")
    draw.line((left + scale, 95, left + scale, chart.height - 68), ink, 2)
    draw.text((left + scale, chart.height - 45), "OpenVINO's speed", ink, font, anchor="mm")
    return chart


def main(sections: list[str]) -> None:
    if unknown := set(sections) - set(SECTIONS):
        sys.exit(f"no section {', '.join(sorted(unknown))}; there are {', '.join(SECTIONS)}")
    pages = {name: next(page for page in PAGES if block(name).search(page.read_text())) for name in sections}
    precompile(operators=True)
    failed = []
    for section, page in pages.items():
        if section == "mmcv" and not importlib.util.find_spec("mmcv"):
            print("mmcv is not installed, so its table stays as it is.")
            continue
        start = time.perf_counter()
        try:
            table = measure(section)
        except subprocess.CalledProcessError:
            failed.append(section)
            continue
        print(f"\n{section}, in {time.perf_counter() - start:.0f} s\n{table}", flush=True)
        write_atomically(page, replace(replace(page.read_text(), section, table), "machine", machine()))
    if any(section in pages for _, section, _ in BARS):
        save_picture(draw_chart(PAGES[0].read_text()), CHART)
    if failed:
        sys.exit(f"these failed, and their tables stay as they were: {' '.join(failed)}")


if __name__ == "__main__":
    main(sys.argv[1:] or list(SECTIONS))
