"""`lorawave simulate`."""

from __future__ import annotations

import io
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import torch
import typer

from lorawave.cli.compile import parse_arguments, split_name
from lorawave.cli.output import guarded
from lorawave.dsl.errors import ArgumentError
from lorawave.runtime.files import write_atomically
from lorawave.runtime.nki import to_numpy


def simulate(
    kernel: Annotated[
        str, typer.Argument(metavar="FILE.py:KERNEL", help="An NKI module, and a kernel in it.")
    ],
    arg: Annotated[
        list[str] | None,
        typer.Option(
            metavar="NAME=VALUE",
            help="An argument: a=bf16[128,64] for random numbers, a=FILE.npy, or alpha=2.0.",
        ),
    ] = None,
    output: Annotated[
        Path | None, typer.Option("--output", "-o", help="An .npz file for the results.")
    ] = None,
) -> None:
    """Run a kernel of any NKI module in the simulator, and print what it cost."""
    from lorawave.emulators.nki import simulate as run

    file, name = split_name(kernel)
    if output is not None and not output.is_dir() and output.suffix != ".npz":
        output = Path(f"{output}.npz")  # As NumPy names it.
    with guarded(output) as path:
        texts = (pair.partition("=")[2].strip() for pair in arg or [])
        arrays = {text: _read(text) for text in texts if text.endswith(".npy")}
        generator = torch.Generator().manual_seed(0)
        arguments = {
            key: _random(value, generator) if isinstance(value, torch.Tensor) else value
            for key, value in parse_arguments(arg or [], arrays).items()
        }
        returned, counts = run(file, name, **arguments)
    results = returned if isinstance(returned, tuple | list) else [returned]
    results = [x for x in results if isinstance(x, np.ndarray)]
    for number, result in enumerate(results):
        undefined = np.isnan(result.astype(np.float32)).sum()
        print(f"result {number}: {result.dtype}{list(result.shape)}, {undefined} NaN")
    for key, amount in vars(counts).items():
        if isinstance(amount, int):
            print(f"{key.replace('_', ' ')}: {amount}")
    print(f"instructions: {counts.instructions.total()}")
    for instruction, amount in counts.instructions.most_common():
        print(f"  {instruction}: {amount}")
    if path is not None:  # NumPy's format has no bfloat16.
        data = io.BytesIO()
        np.savez(data, *(x if x.dtype.isbuiltin == 1 else x.astype(np.float32) for x in results))
        write_atomically(path, data.getvalue())


def _read(file: str) -> Any:
    try:
        with open(file, "rb") as stream:
            return np.lib.format.read_array(stream)
    except (ValueError, EOFError) as error:
        raise ArgumentError(f"{file} does not hold a NumPy array: {error}") from None


def _random(like: torch.Tensor, generator: torch.Generator) -> np.ndarray:
    if like.is_floating_point():
        return to_numpy(torch.randn(like.shape, generator=generator).to(like.dtype))
    return to_numpy(torch.randint(2, like.shape, generator=generator).to(like.dtype))
