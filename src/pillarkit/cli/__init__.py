"""The `pillarkit` command. Each subcommand has a file, and imports what is slow to load only when it runs."""

import atexit
import gc
import sys
from typing import Annotated, Any

import typer
from typer.core import TyperCommand, TyperGroup

import pillarkit
from pillarkit.cli.bench import bench
from pillarkit.cli.compile_ import compile_
from pillarkit.cli.console import USER_ERRORS, print_error
from pillarkit.cli.demo import demo
from pillarkit.cli.detect import detect
from pillarkit.cli.evaluate import evaluate
from pillarkit.cli.export import export
from pillarkit.cli.import_ import import_
from pillarkit.cli.inspect import inspect
from pillarkit.cli.quantize import quantize
from pillarkit.cli.ros import ROS_ARGS, ros
from pillarkit.cli.track import track
from pillarkit.cli.train import train


class _BareFlags:
    """Removes the <bool> that Typer's help puts after a flag, as if it took a value."""

    def get_params(self, ctx: Any) -> Any:
        parameters = super().get_params(ctx)  # type: ignore[misc]
        for parameter in parameters:
            if getattr(parameter, "is_flag", False):
                parameter.metavar = ""
        return parameters


class _Group(_BareFlags, TyperGroup):
    pass


class _Command(_BareFlags, TyperCommand):
    pass


class _RosCommand(_Command):
    """Leaves everything from --ros-args on to ROS."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        own = args.index(ROS_ARGS) if ROS_ARGS in args else len(args)
        ctx.meta[ROS_ARGS] = args[own:]
        return super().parse_args(ctx, args[:own])


app = typer.Typer(
    cls=_Group,
    help="LiDAR 3D detection on the CPU. Start with: pillarkit demo",
    epilog="The kernels for Ascend NPUs are tested without a chip, and have not run on one. Triton kernels for a GPU "
    "or an NPU check themselves on first use; if they fail, a slower path takes over with a warning.",
    context_settings={"help_option_names": ["--help", "-h"]},
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
app.command(cls=_Command)(demo)
app.command(cls=_Command)(detect)
app.command(cls=_Command)(track)
app.command(cls=_RosCommand)(ros)
app.command(cls=_Command)(inspect)
app.command("import", cls=_Command)(import_)
app.command(cls=_Command)(export)
app.command("eval", cls=_Command)(evaluate)
app.command(cls=_Command)(quantize)
app.command(cls=_Command)(train)
app.command(cls=_Command)(bench)
app.command("compile", cls=_Command)(compile_)


def _print_version(asked: bool) -> None:
    if asked:
        print(f"pillarkit {pillarkit.__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[bool, typer.Option("--version", callback=_print_version, help="Print the version.")] = False,
) -> None:
    pass


def main() -> None:
    atexit.register(gc.freeze)  # or Python would spend 0.2 s on its way out, looking for garbage in Numba's objects
    try:
        app(prog_name="pillarkit")
    except USER_ERRORS as error:
        print_error(error)
        sys.exit(1)
