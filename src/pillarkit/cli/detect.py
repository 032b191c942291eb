"""`pillarkit detect`."""

import dataclasses
import enum
import os
from collections import Counter
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from pillarkit.cli import options
from pillarkit.cli.console import USER_ERRORS, print_error, print_note
from pillarkit.cli.options import MODEL_PANEL, SENSOR_PANEL
from pillarkit.cli.report import print_detections

if TYPE_CHECKING:
    from pillarkit import Detector


class Format(enum.StrEnum):
    json = "json"
    csv = "csv"
    kitti = "kitti"


def detect(
    inputs: Annotated[list[Path], typer.Argument(help="Scans, or folders of them.", metavar="INPUT...")],
    model: options.ModelFile = None,
    out: Annotated[
        Path | None, typer.Option("--out", "-o", help="Write a file for each scan here.", metavar="DIR")
    ] = None,
    output_format: Annotated[
        Format | None,
        typer.Option("--format", help="Printed, unless --out is given.", show_default="a table; json with --out"),
    ] = None,
    picture: Annotated[bool, typer.Option("--picture", help="Draw each scan from above, as a PNG.")] = False,
    calib: Annotated[
        Path | None,
        typer.Option(
            help="KITTI calibration file or folder, for --format kitti.", show_default="calib/ beside the scans' folder"
        ),
    ] = None,
    score: Annotated[
        float | None,
        typer.Option(help="The least score to report.", show_default="the model's", rich_help_panel=MODEL_PANEL),
    ] = None,
    point_range: options.PointRange = None,
    backend: options.Backend = "auto",
    provider: options.Provider = None,
    network: options.Network = None,
    backend_options: options.BackendOptions = None,
    threads: options.Threads = None,
    height: Annotated[
        float | None,
        typer.Option(
            help="Metres from the ground up to z = 0.", show_default="estimated", rich_help_panel=SENSOR_PANEL
        ),
    ] = None,
    intensity_max: Annotated[
        float | None, typer.Option(help="The top of the intensity scale, such as 255.", rich_help_panel=SENSOR_PANEL)
    ] = None,
    origin: Annotated[
        str | None, typer.Option(help="X,Y,Z of the sensor, for map coordinates.", rich_help_panel=SENSOR_PANEL)
    ] = None,
    columns: Annotated[
        int | None,
        typer.Option(help="Values a point in .bin files.", show_default="counted", rich_help_panel=SENSOR_PANEL),
    ] = None,
) -> None:
    """Find objects in LiDAR scans.

    pillarkit detect scan.bin --picture

    pillarkit detect kitti/velodyne --model model.onnx --format kitti --out results
    """
    from pillarkit import Detector, Sensor

    scans = _name_scans(inputs)
    if output_format is Format.kitti and out is None and len(scans) > 1:
        raise ValueError("--format kitti needs --out for more than one scan: its lines do not name their scan")
    position = options.parse_numbers("--origin", origin)
    detector = Detector(
        model,
        threads=threads,
        backend=backend,
        provider=provider,
        network=network,
        backend_options=options.parse_backend_options(backend_options),
        point_range=options.parse_numbers("--range", point_range),
        score_threshold=score,
        sensor=Sensor(height=height, intensity_max=intensity_max),
    )
    job = _Job(
        detector,
        out,
        output_format or (Format.json if out else None),
        picture,
        calib,
        position,
        columns,
        len(scans) == 1,
    )
    failed = []
    for name, path in scans.items():
        try:
            job.process(name, path)
        except BrokenPipeError:
            raise
        except USER_ERRORS as error:
            print_error(
                error if isinstance(error, OSError) or str(path) in str(error) else ValueError(f"{path}: {error}")
            )
            failed.append(path)
    if out is not None and len(failed) < len(scans):
        print_note(f"Wrote the results of {len(scans) - len(failed)} of {len(scans)} scans to {out}")
    if failed:
        if len(scans) > 1:
            print_note(f"{len(failed)} of {len(scans)} scans failed: {', '.join(map(str, failed))}")
        raise typer.Exit(1)


def _name_scans(inputs: list[Path]) -> dict[str, Path]:
    """Each scan under a name of its own: where names collide, as much of the path as tells them apart."""
    from pillarkit.io.scans import SUFFIXES, scan_name

    paths: dict[Path, Path] = {}
    for given in inputs:
        found = (
            sorted(path for path in given.iterdir() if path.suffix.lower() in SUFFIXES) if given.is_dir() else [given]
        )
        if not found:
            raise ValueError(f"{given}: expected a folder with {' or '.join(SUFFIXES)} files, found none in it")
        paths |= {Path(os.path.abspath(path)): path for path in found}  # noqa: PTH100
    uses = Counter(scan_name(path).casefold() for path in paths)
    clashing = [path for path in paths if uses[scan_name(path).casefold()] > 1]
    root = os.path.commonpath([path.parent for path in clashing]) if clashing else ""
    named: dict[str, Path] = {}
    for path, given in paths.items():
        name = scan_name(path) if uses[scan_name(path).casefold()] == 1 else path.relative_to(root).as_posix()
        while name in named:
            name += "_"
        named[name] = given
    return named


@dataclasses.dataclass
class _Job:
    detector: "Detector"
    out: Path | None
    output_format: Format | None
    picture: bool
    calib: Path | None
    origin: list[float] | None
    columns: int | None
    only_scan: bool
    header_printed: bool = False

    def process(self, name: str, path: Path) -> None:
        from pillarkit._files import write_atomically
        from pillarkit.io import kitti, read, results

        cloud = read(path, columns=self.columns)
        if self.output_format is Format.kitti:
            dataset = path.absolute().parent.parent
            calibration = kitti.Calibration.read(self._calibration_file(dataset, cloud.name))
            image_size = kitti.read_image_size(dataset, cloud.name)
            cloud = dataclasses.replace(cloud, points=cloud.points[calibration.in_view(cloud.points, image_size)])
        found = self.detector(dataclasses.replace(cloud, name=name), origin=self.origin)

        if self.output_format is Format.kitti:
            suffix, text = ".txt", kitti.format_results(found.boxes, found.scores, found.names, calibration, image_size)
        elif self.output_format is Format.csv:
            suffix, text = ".csv", results.CSV_HEADER * (not self.header_printed) + results.to_csv(found)
            self.header_printed = self.out is None
        else:
            suffix, text = ".json", results.to_json(found)
        if self.out is not None:
            write_atomically(self.out / (name + suffix), text)
        elif self.output_format is not None:
            print(text, end="")
        if self.output_format is None or (self.out is not None and self.only_scan):
            print_detections(str(path), found)
        for note in found.notes:
            print_note(f"{path}: {note}")

        if self.picture:
            from pillarkit.viz import draw_birds_eye, save_picture

            target = (self.out or Path()) / f"{name}.png"
            save_picture(draw_birds_eye(cloud, found), target)
            if self.out is None or self.only_scan:
                print_note(f"Drew {target}")

    def _calibration_file(self, dataset: Path, frame: str) -> Path:
        given = self.calib or dataset / "calib"
        path = given / f"{frame}.txt" if self.calib is None or given.is_dir() else given
        if not path.is_file():
            raise ValueError(f"KITTI results are in the camera's frame, but there is no {path}; give --calib")
        return path
