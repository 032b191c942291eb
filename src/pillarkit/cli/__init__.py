"""The `pillarkit` command. Each subcommand has a file, and imports what is slow to load only when it runs."""

import sys
from typing import Annotated

import typer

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
from pillarkit.cli.train import train

app = typer.Typer(
    help="LiDAR 3D detection on the CPU. Start with: pillarkit demo",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
app.command()(demo)
app.command()(detect)
app.command()(inspect)
app.command("import")(import_)
app.command()(export)
app.command("eval")(evaluate)
app.command()(quantize)
app.command()(train)
app.command()(bench)
app.command("compile")(compile_)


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
    try:
        app(prog_name="pillarkit")
    except USER_ERRORS as error:
        print_error(error)
        sys.exit(1)
