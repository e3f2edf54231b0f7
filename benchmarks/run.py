"""Measures lorawave beside its peers in one process, and prints a table of ratios.

python benchmarks/run.py [--device cpu|cuda] [--kernels] [WORD ...]

Words select the rows whose names contain one of them. Each result is checked before it is timed.
"""

import argparse
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
from timing import compare
from workloads import Workload, attention, gemm, lora

LONG, SHORT, LARGE = (4, 16, 4096, 128), (16, 12, 1024, 64), (8192, 4096, 4096)
SMALL, CPU_HEADS, CPU_LINEAR = (16384, 1024, 1024), (1, 8, 2048, 64), (1024, 1024, 1024)


class Row(NamedTuple):
    """`goal` is the most that lorawave's time should be, over the yardstick's."""

    device: str
    name: str
    goal: float
    make: Callable[[str], Workload]


def _name(work: str, shape: tuple[int, ...], backward: bool, note: str = "") -> str:
    return f"{work} {'x'.join(map(str, shape))}{note}, {'with backward' if backward else 'forward'}"


def attention_row(
    device: str, shape: tuple[int, ...], backward: bool, goal: float, **options: object
) -> Row:
    note = "".join(f", {key} {value}" for key, value in options.items())
    return Row(
        device,
        _name("attention", shape, backward, note),
        goal,
        partial(attention, shape=shape, backward=backward, **options),
    )


def lora_row(device: str, shape: tuple[int, ...], backward: bool, goal: float) -> Row:
    make = partial(lora, shape=shape, backward=backward, dropout=0.1 * backward)
    return Row(device, _name("LoRA", shape, backward, ", dropout 0.1" * backward), goal, make)


ROWS = [
    attention_row("cuda", LONG, False, 1.0),
    attention_row("cuda", LONG, True, 1.1),
    attention_row("cuda", (1, 16, 16384, 128), False, 1.0),
    attention_row("cuda", (1, 16, 16384, 128), True, 1.1),
    attention_row("cuda", SHORT, True, 1.3),
    attention_row("cuda", SHORT, True, 1.3, dropout=0.1),
    attention_row("cuda", LONG, False, 1.3, target="sm_80"),
    lora_row("cuda", LARGE, False, 1.3),
    lora_row("cuda", LARGE, True, 1.2),
    lora_row("cuda", SMALL, True, 1.8),
    Row("cuda", "GEMM 8192x8192x8192", 1.05, partial(gemm, size=8192)),
    attention_row("cpu", CPU_HEADS, False, 1.0),
    attention_row("cpu", CPU_HEADS, True, 0.5),
    lora_row("cpu", CPU_LINEAR, False, 1.3),
    lora_row("cpu", CPU_LINEAR, True, 1.0),
]


def measure(row: Row, kernels: bool) -> None:
    torch.manual_seed(0)
    workload = row.make(row.device)
    with torch.no_grad():
        found, expected = (x.float() for x in workload.check())
    error = ((found - expected).norm() / expected.norm()).item()
    if not error < (1e-2 if row.device == "cuda" else 1e-5):
        raise SystemExit(f"{row.name}: the result is wrong, with a relative error of {error:.1e}")
    timings = compare(workload.calls, row.device)
    ours, yardstick, *_ = (timing.total for timing in timings.values())
    peers = "; ".join(f"{name} {timing.total:.3f}" for name, timing in list(timings.items())[1:])
    print(
        f"| {row.name} | {ours:.3f} | {peers} | {ours / yardstick:.2f} | {row.goal} |", flush=True
    )
    if kernels:
        print(
            "   ",
            "; ".join(f"{name[:28]} {ms:.3f}" for name, ms in timings["lorawave"].kernels.items()),
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("words", nargs="*")
    parser.add_argument(
        "--device", choices=["cpu", "cuda"], default="cuda" if torch.cuda.is_available() else "cpu"
    )
    parser.add_argument("--kernels", action="store_true", help="show each GPU kernel's time")
    options = parser.parse_args()
    machine = (
        torch.cuda.get_device_name()
        if options.device == "cuda"
        else f"{torch.get_num_threads()} CPU threads"
    )
    print(f"{machine}, torch {torch.__version__}\n")
    print("| Work | lorawave, ms | Peers, ms | Ratio to the first | Goal |\n|---|---|---|---|---|")
    for row in ROWS:
        if row.device == options.device and any(word in row.name for word in options.words or [""]):
            measure(row, options.kernels)


if __name__ == "__main__":
    main()
