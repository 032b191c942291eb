"""`pillarkit detect`."""

import contextlib
import enum
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from pillarkit.cli import options
from pillarkit.cli.class_options import parse_thresholds
from pillarkit.cli.console import print_note
from pillarkit.cli.options import MODEL_PANEL
from pillarkit.cli.remedies import with_flags
from pillarkit.cli.report import ScanList, print_detections, progress_bar
from pillarkit.cli.sensor_options import SensorOptions, with_sensor_options

if TYPE_CHECKING:
    from pillarkit.batch import Job, Result

_MAX_LISTED = 20


class Format(str, enum.Enum):
    json = "json"
    csv = "csv"
    kitti = "kitti"
    parquet = "parquet"
    txt = "txt"
    sustechpoints = "sustechpoints"
    labelcloud = "labelcloud"


@with_sensor_options
def detect(
    inputs: Annotated[list[Path], typer.Argument(help="Scans, ROS recordings, folders or globs.", metavar="INPUT")],
    model: options.ModelFile = None,
    out: Annotated[
        Path | None,
        typer.Option(
            "--out", "-o", help="A folder, in which a stopped run resumes, or a .parquet or .mcap file.", metavar="PATH"
        ),
    ] = None,
    output_format: Annotated[
        Format | None,
        typer.Option(
            "--format",
            help="Results as json, csv, kitti or parquet, or labels to correct as txt, sustechpoints or labelcloud.",
            show_default="a table; json with --out",
            metavar="FORMAT",
        ),
    ] = None,
    overwrite: Annotated[
        bool, typer.Option("--overwrite", help="Replace files that detect did not write, and edited labels.")
    ] = False,
    calib: Annotated[
        Path | None,
        typer.Option(
            help="KITTI calibration file or folder, for --format kitti and KITTI's --labels.",
            show_default="calib/ beside the scans' folder",
        ),
    ] = None,
    ray: Annotated[str | None, typer.Option(help="Run on this Ray cluster.", metavar="ADDRESS")] = None,
    picture: Annotated[
        bool,
        typer.Option(
            "--picture", help="Draw each scan from above, and several as a GIF.", rich_help_panel=options.SEE_PANEL
        ),
    ] = False,
    zoom: Annotated[
        float | None,
        typer.Option(
            help="Pictures show this far on each side of the sensor. Results do not change.",
            show_default="the points",
            metavar="METRES",
            rich_help_panel=options.SEE_PANEL,
        ),
    ] = None,
    rerun: options.Rerun = False,
    labels: Annotated[
        Path | None, typer.Option(help="Draw the labels in this file or folder too.", rich_help_panel=options.SEE_PANEL)
    ] = None,
    score: Annotated[
        str | None,
        typer.Option(
            help="The lowest score to report: 0.5, Car=0.6,Pedestrian=0.4, or low to keep all that scoring needs.",
            show_default="the model's; low for --format kitti",
            metavar="SCORE",
            rich_help_panel=MODEL_PANEL,
        ),
    ] = None,
    classes: options.Classes = None,
    refine: Annotated[
        bool | None,
        typer.Option(help="Run the second stage.", show_default="if the model has one", rich_help_panel=MODEL_PANEL),
    ] = None,
    poses: Annotated[
        str | None,
        typer.Option(
            help="A KITTI or TUM file, or an odometry topic, for a model that merges several sweeps.",
            show_default="the recording's",
            metavar="FILE",
            rich_help_panel=MODEL_PANEL,
        ),
    ] = None,
    times: Annotated[
        Path | None,
        typer.Option(
            help="Each scan's time on a line.",
            show_default="stamps, times.txt or file names",
            metavar="FILE",
            rich_help_panel=MODEL_PANEL,
        ),
    ] = None,
    point_range: options.PointRange = None,
    backend: options.Backend = "auto",
    provider: options.Provider = None,
    network: options.Network = None,
    backend_options: options.BackendOptions = None,
    threads: options.Threads = None,
    *,
    given: SensorOptions,
) -> None:
    """Find objects in LiDAR scans: .bin, PCD, PLY, LAS, LAZ, E57, Feather, NPY, CSV, XYZ, PTS, ROS bags and MCAP.

    pillarkit detect scan.pcd --picture

    pillarkit detect drive.mcap --topic /ouster/points --out results

    pillarkit detect scene/lidar --format sustechpoints --out scene/label

    pillarkit detect kitti/velodyne --model model.onnx --format kitti --out results
    """
    from pillarkit import Detector
    from pillarkit.batch import Job

    detector = Detector(
        model,
        threads=threads,
        backend=backend,
        provider=provider,
        network=network,
        backend_options=options.parse_backend_options(backend_options),
        point_range=options.parse_numbers("--range", point_range),
        score_threshold=_parse_score(score, output_format),
        refine=refine,
        sensor=given.sensor,
    )
    mcap = None
    if out is not None and out.suffix.lower() == ".mcap" and not out.is_dir():
        from pillarkit.batch.mcap_output import McapOutput

        if output_format is not None:
            raise ValueError(f"the output {out} is an MCAP file, but the format is {output_format.value}")
        mcap = McapOutput(out, inputs, overwrite=overwrite)
    job = Job(
        detector,
        inputs,
        None if mcap else out,
        format=output_format and output_format.value,
        classes=options.parse_names(classes),
        low_scores=False,
        overwrite=overwrite,
        picture=picture,
        zoom=zoom,
        rerun=rerun,
        calib=calib,
        labels=labels,
        origin=given.position,
        columns=given.columns,
        topic=given.topic,
        poses=poses,
        times=times,
        keep_clouds=mcap is not None and mcap.wants_points,
    )
    if job.skipped:
        print_note(f"Resuming: {out} already has the results of {job.skipped:,} of {job.total:,} scans")
    for note in job.notes:
        print_note(note)
    if job.replaced:
        print_note(f"Replacing {job.replaced:,} results that are damaged, or of another model, options or input file")

    printer, done, failed = _Printer(job, out is None), job.skipped, []
    with progress_bar(job.total, job.skipped, wanted=out is not None or not sys.stdout.isatty()) as advance:
        results = _off_stdout(job.run(ray=ray)) if ray else job.run()
        for result in mcap.write(results) if mcap else results:
            printer.show(result)
            done += result.error is None
            failed += [] if result.error is None else [result.place]
            advance()
    printer.summarise()
    if out is not None and done:
        print_note(f"Wrote the results of {done:,} of {job.total:,} scans to {out}")
    for path in job.written:
        if path != out:
            print_note(f"Wrote {path}")
    if failed:
        if job.total > 1:
            more = f" and {len(failed) - _MAX_LISTED:,} more" if len(failed) > _MAX_LISTED else ""
            print_note(f"{job.total - done:,} of {job.total:,} scans failed: {'; '.join(failed[:_MAX_LISTED])}{more}")
        raise typer.Exit(1)


def _parse_score(text: str | None, output_format: Format | None) -> Any:
    """KITTI results are made for scoring, so by default they keep their low scores."""
    if text == "low" or (text is None and output_format is Format.kitti):
        return "low"
    return parse_thresholds("--score", text)


def _off_stdout(results: Iterator["Result"]) -> Iterator["Result"]:
    """Send Ray's messages about lost workers to standard error, away from the results."""
    while True:
        with contextlib.redirect_stdout(sys.stderr):
            result = next(results, None)
        if result is None:
            return
        yield result


class _Printer:
    def __init__(self, job: "Job", to_stdout: bool) -> None:
        self._job, self._to_stdout, self._first = job, to_stdout, True
        self._missing_packages: set[str] = set()
        self._notes: dict[str, ScanList] = {}  # by code, in order of appearance
        self._own_vehicle, self._own_vehicle_boxes = ScanList(), 0
        self._count = 0

    def show(self, result: "Result") -> None:
        self._count += 1
        if result.found is None:
            if result.missing_package not in self._missing_packages:
                print_note(f"error: {with_flags(result.error or '')}")
            self._missing_packages.update(filter(None, [result.missing_package]))
            return
        alone = self._job.total == 1
        suffix = next((suffix for suffix in result.files if suffix != ".png"), None)
        if self._to_stdout and suffix:
            text = result.files[suffix].decode()
            print(text if self._first or suffix != ".csv" else text.partition("\n")[2], end="", flush=True)
            self._first = False
        elif self._to_stdout or alone:
            print_detections(result.place, result.found)
        for note in {note.code: note for note in result.found.notes}.values():
            if note.code not in self._notes:
                number = "" if alone else f"Note {len(self._notes) + 1}, "
                print_note(f"{number}{result.place}: {with_flags(note)}")
            self._notes.setdefault(note.code, ScanList()).add(self._count, result.name)
        if result.found.own_vehicle_boxes:
            self._own_vehicle.add(self._count, result.name)
            self._own_vehicle_boxes += result.found.own_vehicle_boxes
        if ".png" in result.files and (self._to_stdout or alone):
            print_note(f"Drew {self._job.file_of(result.name, '.png')}")

    def summarise(self) -> None:
        """Say for how many scans, and for which, each note holds."""
        for number, scans in enumerate(self._notes.values() if self._job.total > 1 else (), 1):
            print_note(f"Note {number} holds for {scans.count:,} of {self._count:,} scans: {scans}")
        if self._own_vehicle.count and (self._job.total > 1 or not self._first):
            print_note(
                f"Boxes left out as the sensor's own vehicle: {self._own_vehicle_boxes:,}, "
                f"in {self._own_vehicle.count:,} of {self._count:,} scans: {self._own_vehicle}"
            )
