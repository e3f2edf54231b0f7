"""`lorawave check`."""

from __future__ import annotations

import contextlib
import multiprocessing
import threading
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from typing import Annotated, NamedTuple

import torch
import typer
from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

from lorawave.cli.machine import native_device, native_target
from lorawave.codegen import targets
from lorawave.codegen.jobs import cores
from lorawave.compiled import INTERPRETER, emulate, emulation
from lorawave.dsl.errors import ArgumentError, KernelError
from lorawave.runtime import progress

_MOST_JOBS = 4  # Each is a process with its own torch.
_interrupted = threading.Event()


class Line(NamedTuple):
    """A line of the table."""

    case: str
    tensor: str = ""
    error: str = ""
    allowed: str = ""
    passed: bool = False
    problem: str = ""


def check(
    target: Annotated[
        str | None,
        typer.Option(
            help=f"One of {', '.join(targets.NAMES)}, or {INTERPRETER}. "
            "What this machine cannot run is emulated.",
            show_default="this machine",
        ),
    ] = None,
    only: Annotated[
        str, typer.Option(metavar="TEXT", help="Run the cases whose name contains this.")
    ] = "",
    jobs: Annotated[
        int | None, typer.Option(min=1, help="Processes to use.", show_default="up to 4")
    ] = None,
) -> None:
    """Run the library's operators against torch, and print a table. Exits with 1 on a failure."""
    from lorawave.check import cases

    target = target or native_target()
    with emulate(target):
        device = native_device() if emulation.applies(native_device()) else torch.device("cpu")
    names = {number: case.name for number, case in enumerate(cases()) if only in case.name}
    if not names:
        known = "; ".join(case.name for case in cases())
        raise ArgumentError(f"No case has {only!r} in its name. The cases are: {known}.")
    jobs = min(jobs or min(cores(), _MOST_JOBS), len(names))
    lines: list[Line] = []
    with progress.display() as display:
        task = display.add_task(f"Checking {len(names)} cases on {target}")
        for done, found in enumerate(_run_all(names, target, device, jobs), 1):
            lines += found
            display.update(task, description=f"Checked {done} of {len(names)} cases on {target}")
    emulated = device.type == "cpu" and target in (*targets.GPUS, *targets.NEURON)
    _report(lines, target + ", emulated" * emulated)
    raise typer.Exit(not all(line.passed for line in lines))


def _run_all(
    names: dict[int, str], target: str, device: torch.device, jobs: int
) -> Iterator[list[Line]]:
    if jobs == 1:
        yield from (_run(number, target, device) for number in names)
        return
    context = multiprocessing.get_context("spawn")
    pool = ProcessPoolExecutor(jobs, context, torch.set_num_threads, (1,))
    with contextlib.ExitStack() as stack:
        stack.callback(pool.shutdown, cancel_futures=True)
        futures = [pool.submit(_run_in_worker, number, target, device) for number in names]
        for name, future in zip(names.values(), futures):
            try:
                yield future.result()
            except BrokenProcessPool:
                yield [Line(name, problem="A process died. Try --jobs 1.")]


def _run_in_worker(number: int, target: str, device: torch.device) -> list[Line]:
    """After Ctrl-C the pool would go on with the cases that it has already queued."""
    if _interrupted.is_set():
        raise KeyboardInterrupt
    try:
        return _run(number, target, device)
    except KeyboardInterrupt:
        _interrupted.set()
        raise


def _run(number: int, target: str, device: torch.device) -> list[Line]:
    from lorawave.check import cases, run

    case = cases()[number]
    try:
        with emulate(target), progress.hidden():
            rows = run(case, device)
    except KernelError as error:
        return [Line(case.name, problem=str(error))]
    return [Line(case.name, x.name, f"{x.error:.1e}", f"{x.allowed:.1e}", x.passed) for x in rows]


def _report(lines: list[Line], where: str) -> None:
    numbers = (Column(title, justify="right") for title in ("Error", "Allowed"))
    table = Table(Column("Case", overflow="fold"), "Tensor", *numbers, "Result", box=None)
    for line, above in zip(lines, [None, *(line.case for line in lines)]):
        verdict = Text("ok", "green") if line.passed else Text("FAILED", "bold red")
        table.add_row(
            Text(line.case * (line.case != above)), line.tensor, line.error, line.allowed, verdict
        )
    console = Console()
    console.width = console.width if console.is_terminal else 200
    console.print(table)
    for line in lines:
        if line.problem:
            print(f"{line.case}: {line.problem}")
    print(f"{sum(line.passed for line in lines)} of {len(lines)} checks passed on {where}")
