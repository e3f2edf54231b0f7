"""The `lorawave` command. Each subcommand has its own module."""

from __future__ import annotations

import sys
from collections.abc import Sequence

import typer

from lorawave.cli.cache import cache
from lorawave.cli.check import check
from lorawave.cli.compile import compile
from lorawave.cli.simulate import simulate
from lorawave.cli.tune import tune
from lorawave.dsl.errors import KernelError

app = typer.Typer(
    help="Compile and check lorawave's kernels.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
for command in (check, compile, tune, simulate, cache):
    app.command()(command)


def main(arguments: Sequence[str] | None = None) -> None:
    """Exits with 0, with 1 for a failed check or a mistake in the input, or with 2 for misuse."""
    try:
        app(arguments, prog_name="lorawave")
    except (KernelError, OSError) as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(1)
