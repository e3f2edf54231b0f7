"""`lorawave tune`."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated, Any

import torch
import typer

from lorawave.cli.compile import example_call
from lorawave.cli.output import guarded
from lorawave.dsl.errors import ArgumentError
from lorawave.tuner.search import TRIALS, Search


def tune(
    kernel: Annotated[
        str, typer.Argument(metavar="FILE.py:KERNEL", help="A file, and a kernel's name in it.")
    ],
    arg: Annotated[
        list[str] | None,
        typer.Option(
            metavar="NAME=VALUE", help="An argument: a=bf16[128,64] for random numbers, or alpha=2."
        ),
    ] = None,
    output: Annotated[
        Path, typer.Option("--output", "-o", help="The tuning file to add the winner to.")
    ] = Path("tuning.json"),
    space: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME=N,N", help="Values to combine: M=64,128, stages=2,3, waves=4."),
    ] = None,
    trials: Annotated[int, typer.Option(help="The most candidates, without --space.")] = TRIALS,
    cpu: Annotated[bool, typer.Option("--cpu", help="Tune for the CPU, not the GPU.")] = False,
) -> None:
    """Find a kernel's fastest tile sizes, stages and waves on this machine, and store them."""
    listed = _space(space) if space else None
    with guarded(output, opens=False) as path:  # The kernel may load the file that this adds to.
        found, examples = example_call(kernel, arg or [])
    device = "cuda" if torch.cuda.is_available() and not cpu else "cpu"
    generator = torch.Generator(device).manual_seed(0)
    search = Search(found, [_filled(x, generator) for x in examples])
    winner = search.run(listed, trials, path)
    ranked = sorted(search.trials.values(), key=lambda x: (x.problem is not None, x.ratio))
    width = max(len(str(trial.choice)) for trial in ranked)
    for trial in ranked:
        timing = f"{search.untuned_seconds * trial.ratio * 1e6:9.1f} us  {trial.ratio:5.2f}x"
        print(
            f"{'*' if trial is winner else ' '} {trial.choice!s:{width}}  {trial.problem or timing}"
        )
    print(f"Wrote the choice marked * to {output} for {search.target}")


def _filled(value: Any, generator: torch.Generator) -> Any:
    if not isinstance(value, torch.Tensor) or not value.is_meta:
        return value
    tensor = torch.empty_like(value, device=generator.device)
    if tensor.is_floating_point():
        return tensor.normal_(generator=generator)
    return tensor.random_(0, 2, generator=generator)


def _space(pairs: list[str]) -> dict[str, list[int]]:
    found: dict[str, list[int]] = {}
    for pair in pairs:
        name, _, text = pair.partition("=")
        try:
            found.setdefault(name.strip(), []).extend(map(int, text.split(",")))
        except ValueError:
            raise ArgumentError(f"--space takes NAME=N,N, as in M=64,128, not {pair!r}.") from None
    return found
