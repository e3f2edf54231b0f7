"""Measures lorawave beside its peers in one process, and prints a table of ratios.

python benchmarks/run.py [--device cpu|cuda] [--kernels] [--jobs N] [--json FILE]
                         [--sweep] [--seed N] [--charts DIR] [--no-table] [--dry-run] [WORD ...]

Words select the rows of the table and the sweeps whose names contain one of them. Each result and
gradient is checked before it is timed. The exit status is 1 if a check, a row or a peer failed.
"""

import argparse
import contextlib
import dataclasses
import importlib.util
import json
import multiprocessing
import os
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

import ampere
import charts
import contention
import derived
import lora_shapes
import shapes
import sweep
import torch
from layers import int4, output, qkv
from measure import BRIEF_TIME, COMPILE, HOST, MEMORY, Result, Row, measure
from overheads import attention_launch, cold_compile
from workloads import attention, decoding, dense_attention, float8_gemm, gemm, lora, loss, odd_rows

import lorawave as lw

LONG, SHORT, LARGE = (4, 16, 4096, 128), (16, 12, 1024, 64), (8192, 4096, 4096)
SMALL, CPU_HEADS, CPU_LINEAR = (16384, 1024, 1024), (1, 8, 2048, 64), (1024, 1024, 1024)
TINY, CACHE = (128, 512, 512), (8, 8, 8192, 128)  # The cache is 256 MiB, five times an H100's L2.
QKV, MERGED = (4, 2048, 4096, 32, 8, 128), (4, 32, 2048, 128)
HEAD = (8192, 2048, 128256)  # Tokens, features and words.
DRAWN = shapes, lora_shapes  # Each has random shapes, and a summary of them.
FLEX_LENGTHS = (512, 4096, 16384)  # FlexAttention compiles anew for each.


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


def loss_row(device: str, shape: tuple[int, ...], goal: float | None = None) -> Row:
    return Row(device, _name("loss", shape, True), goal, partial(loss, shape=shape))


def int4_row(shape: tuple[int, ...], backward: bool, goal: float, symmetric: bool = False) -> Row:
    name = _name("int4", shape, backward, ", symmetric" if symmetric else ", asymmetric")
    make = partial(int4, shape=shape, backward=backward, symmetric=symmetric)
    return Row("cuda", name, goal, make)


def projection_row(work: str, backward: bool, adapted: bool, goal: float | None) -> Row:
    workload, shape = {"QKV": (qkv, QKV), "output": (output, MERGED)}[work]
    name = _name(f"{work} projection", shape, backward, ", adapters" * adapted)
    make = partial(workload, shape=shape, backward=backward, adapted=adapted)
    return Row("cuda", name, goal, make)


def memory_row(row: Row) -> Row:
    return row._replace(name=f"peak memory: {row.name}", meter=MEMORY)


def small_lora_row(backward: bool) -> Row:
    row = lora_row("cuda", TINY, backward, 1.0)
    make = partial(row.make, beside_peft=True)
    return row._replace(name=f"host time: {row.name}", make=make, meter=HOST)


def compile_row(work: str, target: str) -> Row:
    name = f"cold compile: {work} forward for {target}, slowest kernel"
    goal = {"cpu": 1.0, "sm_90a": 1.5}[target]
    return Row("any", name, goal, partial(cold_compile, work=work, target=target), COMPILE)


def chart_row(length: int) -> Row:
    shape = 16384 // length, 16, length, 128
    make = partial(attention, shape=shape, backward=True, dense=True, flex=length in FLEX_LENGTHS)
    name = _name("chart: attention", shape, True)
    return Row("cuda", name, None, make, BRIEF_TIME, charts.SERIES, length)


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
    loss_row("cuda", HEAD, 1.1),
    loss_row("cuda", (4096, 4096, 128256), 1.1),
    loss_row("cuda", (1024, 2048, 128256), 1.1),
    loss_row("cuda", (4096, 896, 151936)),
    loss_row("cuda", (8192, 768, 32128)),
    int4_row((4096, 4096, 32), True, 1 / 3),
    int4_row((4096, 4096, 32), True, 1 / 3, symmetric=True),
    int4_row((14336, 4096, 256), True, 1 / 3),
    projection_row("QKV", False, False, 1.1),
    projection_row("QKV", True, False, 1.1),
    projection_row("QKV", True, True, 0.5),
    projection_row("output", True, False, None),
    projection_row("output", True, True, None),
    Row("cuda", "GEMM 8192x8192x8192", 1.05, partial(gemm, size=8192)),
    Row("cuda", "odd rows 8192x50257", None, partial(odd_rows, shape=(8192, 50257))),
    Row("cuda", "float8 GEMM 8192x8192x8192", 1.05, partial(float8_gemm, size=8192)),
    Row(
        "cuda",
        _name("attention", LONG, True, ", dense 1hss bias"),
        0.25,
        partial(dense_attention, shape=LONG),
    ),
    Row(
        "cuda",
        "decoding 8192 keys, batch 8, 32 and 8 heads of 128, T5 bias",
        1 / 0.7,
        partial(decoding, shape=CACHE, heads=32),
    ),
    *shapes.ROWS,
    *ampere.ROWS,
    *lora_shapes.ROWS,
    *contention.ROWS,
    *derived.ROWS,
    memory_row(attention_row("cuda", LONG, True, 1.1)),
    memory_row(lora_row("cuda", LARGE, True, 1.1)),
    memory_row(loss_row("cuda", HEAD)),
    memory_row(int4_row((4096, 4096, 32), True, 0.5)),
    memory_row(int4_row((14336, 4096, 256), True, 0.5)),
    Row("cuda", "host time: one GEMM launch", 15, partial(gemm, size=128, alone=True), HOST),
    Row("cuda", "host time: one attention launch", 15, attention_launch, HOST),
    small_lora_row(False),
    small_lora_row(True),
    attention_row("cpu", CPU_HEADS, False, 1.0),
    attention_row("cpu", CPU_HEADS, True, 0.5),
    lora_row("cpu", CPU_LINEAR, False, 1.3),
    lora_row("cpu", CPU_LINEAR, True, 1.0),
    loss_row("cpu", (512, 256, 32128), 1.0),
    *(compile_row(work, target) for target in ("cpu", "sm_90a") for work in ("attention", "LoRA")),
]


def selected(options: argparse.Namespace) -> list[Row]:
    """Host times come first, before the profiler has hooked the launches."""
    table = (
        [*shapes.ROWS, *lora_shapes.ROWS, *contention.ROWS, *derived.ROWS]
        if options.dry_run
        else ROWS
    )
    sweeps = [] if options.seed is None else DRAWN
    drawn = [row for each in sweeps for row in each.random_rows(options.seed)]
    rows = [
        row
        for row in table * options.table + sweep.ROWS * options.sweep + drawn
        if (options.dry_run or row.device in (options.device, "any"))
        and any(word in row.name for word in options.words or [""])
    ]
    rows += [chart_row(512 << n) for n in range(6) if options.charts]
    return sorted(rows, key=lambda row: row.meter is not HOST)


def _warm(options: argparse.Namespace, number: int) -> None:
    os.environ["TORCHINDUCTOR_COMPILE_THREADS"] = "1"  # Or each job starts a pool of its own.
    measure(selected(options)[number], options.device, timed=False)


def compile_ahead(options: argparse.Namespace) -> None:
    """Fills the disk caches. Whatever fails here fails again when it is measured, and is shown."""
    numbers = [n for n, row in enumerate(selected(options)) if row.meter is not COMPILE]
    start = time.perf_counter()
    with ProcessPoolExecutor(options.jobs, multiprocessing.get_context("spawn")) as pool:
        for number in reversed(numbers):  # The charts' peers take the longest.
            pool.submit(_warm, options, number)
    print(f"Compiled in {time.perf_counter() - start:.0f} s", flush=True)


def show(result: Result, kernels: bool) -> None:
    digits = {"ms": 3, "MiB": 0, "x": 2}.get(result.unit, 1)
    figures = {name: f"{x:.{digits}f} {result.unit}" for name, x in result.figures.items()}
    ours = figures.pop("lorawave", "failed")
    peers = "; ".join(f"{name} {figure}" for name, figure in figures.items()) or "-"
    ratio = f"{result.ratio:.2f}" if result.ratio else "-"
    goal = f"{result.goal:.3g}" if result.goal else "-"
    if result.goal and not figures and not result.failures:
        goal += f" {result.unit}"
    if result.goal and result.ratio and result.name.startswith("decoding"):
        ratio += f" ({1 / result.ratio:.0%} of its bandwidth)"
        goal += f" ({1 / result.goal:.0%})"
    print(f"| {result.name} | {ours} | {peers} | {ratio} | {goal} |", flush=True)
    if kernels and result.kernels:
        print("   ", "; ".join(f"{name[:28]} {x:.3f}" for name, x in result.kernels.items()))
    for peer in result.left_out:
        print(f"    Left out: {peer}", flush=True)
    for failure in result.failures:
        print(f"    FAILED: {failure}", flush=True)


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add, found = parser.add_argument, "cuda" if torch.cuda.is_available() else "cpu"
    add("words", nargs="*")
    add("--device", choices=["cpu", "cuda"], default=found)
    add("--kernels", action="store_true", help="show each kernel's time")
    add("--jobs", type=int, metavar="N", help="first compile in N processes; 8 with --seed")
    add("--json", type=Path, metavar="FILE", help="write every figure there")
    add("--sweep", action="store_true", help="add ratios over lengths and widths, and flag cliffs")
    add("--seed", type=int, metavar="N", help="add 100 random shapes each of attention and LoRA")
    add("--dry-run", action="store_true", help="run models' shapes tiny, in the interpreter")
    add("--charts", type=Path, metavar="DIR", help="measure and draw time and memory by length")
    add("--no-table", dest="table", action="store_false", help="leave the table's rows out")
    options = parser.parse_args()
    if options.dry_run:
        options.device, options.jobs = "cpu", 0
    if options.jobs is None:
        options.jobs = 0 if options.seed is None else 8
    if options.device == "cpu" and options.seed is not None and not options.dry_run:
        parser.error("--seed needs a GPU, or --dry-run")
    if options.device == "cuda" and found != "cuda":
        parser.error("torch finds no GPU")
    if options.device == "cpu" and (options.sweep or options.charts):
        parser.error("--sweep and --charts need a GPU")
    if not selected(options):
        parser.error("no row is selected")
    return options


def main() -> None:
    options = parse()
    if options.jobs > 0:
        compile_ahead(options)
    on_gpu = options.device == "cuda"
    machine = torch.cuda.get_device_name() if on_gpu else f"{torch.get_num_threads()} CPU threads"
    if options.dry_run:
        machine = "A dry run, with tiny shapes and stand-ins for peers. Its figures mean nothing"
    report = {"machine": f"{machine}, torch {torch.__version__}", "rows": []}
    files = [
        path for path in (options.json, options.charts and options.charts / "data.json") if path
    ]
    print(f"{report['machine']}\n")
    print("| Work | lorawave | Peers | Ratio to the first | At most |\n|---|---|---|---|---|")
    results = []
    for row in selected(options):
        with lw.emulate("interpreter") if options.dry_run else contextlib.nullcontext():
            results.append(measure(row, options.device))
        show(results[-1], options.kernels)
        report["rows"].append(dataclasses.asdict(results[-1]))
        for path in files:  # After each row, so that an interrupted run keeps what it has.
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(json.dumps(report, indent=1) + "\n")
    for each in DRAWN:
        if any(result.series == each.RANDOM for result in results):
            print(f"\n{each.summary(results)}")
    if options.sweep:
        flagged = "\n".join(f"CLIFF {cliff}" for cliff in sweep.cliffs(results))
        print(f"\n{flagged or 'No point is more than 25% worse than its neighbours.'}")
    if options.charts and importlib.util.find_spec("matplotlib"):
        charts.draw(report, options.charts)
    elif options.charts:
        print(
            f"\nDraw where matplotlib is: python benchmarks/charts.py {files[-1]} {options.charts}"
        )
    if failed := [result.name for result in results if result.failures]:
        sys.exit("\nFailed: " + "; ".join(failed))


if __name__ == "__main__":
    main()
