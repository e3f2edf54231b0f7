"""The `lorawave` command. Each subcommand has its own module."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable, Sequence
from typing import Any

import typer

from lorawave.cli.cache import cache
from lorawave.cli.check import check
from lorawave.cli.compile import compile
from lorawave.cli.simulate import simulate
from lorawave.cli.tune import tune
from lorawave.dsl.errors import KernelError, TraceError, raised_at

app = typer.Typer(
    help="Compile and check lorawave's kernels.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)


def _to_its_end(command: Callable[..., None]) -> Callable[..., None]:
    """The user's code runs inside a command, and must not end it as if it had done its work."""

    @functools.wraps(command)
    def run(**options: Any) -> None:
        try:
            command(**options)
        except SystemExit as error:
            raise TraceError(
                f"This called sys.exit({error.code!r}), so nothing was written. "
                'Move it under `if __name__ == "__main__":`.',
                raised_at(error),
            ) from None

    return run


for command in (check, compile, tune, simulate, cache):
    app.command()(_to_its_end(command))


def main(arguments: Sequence[str] | None = None) -> None:
    """Exits with 0, with 1 for a failed check or a mistake in the input, or with 2 for misuse."""
    try:
        app(arguments, prog_name="lorawave")
    except (KernelError, OSError) as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(1)
