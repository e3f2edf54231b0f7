"""Compares a LoRA training step under lorawave with what a user would pick instead.

python benchmarks/training.py [--setups NAME ...] [--jobs NAME ...] [--kernels [SETUP ...]] [--tiny]

A step is the forward and backward pass as the stock Trainer runs it: bf16 weights, float32 rank-16
adapters on all linears, autocast, and the model's true vocabulary. The weights are random. The
floor is the frozen weights' cuBLAS products and cuDNN's attention alone. Liger's loss runs beside
layers under torch.compile, which T5 gets alone. First steps compile side by side and share their
caches, so their times are rough: first_step.py measures lorawave's with the machine to itself.
"""

import argparse
import importlib
import math
import os
import re
import sys
import time
from collections.abc import Callable
from functools import partial
from importlib.util import find_spec
from typing import Any

from training_jobs import GOALS, JOBS, PEERS, SETUPS, Goal, Job
from training_turns import Task, run_all

Results = dict[tuple[str, str], dict[str, Any]]
PACKAGES = {"liger": "liger_kernel", "unsloth": "unsloth"}
SPARE_GIB = 6  # For waiting processes, and since Unsloth sizes its loss by the free memory.


def measure(setup: str, job: Job, *arguments: Any) -> dict[str, Any]:
    """Runs in a process of its own, where Unsloth has to be imported before transformers."""
    os.environ.update(HF_HUB_OFFLINE="1", UNSLOTH_DISABLE_STATISTICS="1")
    os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "4")
    if setup == "unsloth":
        importlib.import_module("unsloth")
    return importlib.import_module("training_steps").measure(setup, job, *arguments)


def obstacle(setup: str, on_gpu: bool, tokenizer: str | None) -> str | None:
    if setup in PACKAGES and find_spec(PACKAGES[setup]) is None:
        return "it is not installed"
    if setup in PACKAGES and not on_gpu:
        return "it needs a GPU"
    if setup == "unsloth" and not os.path.isdir(tokenizer or ""):
        return "it needs --tokenizer, a folder with any tokenizer's files"
    return None


def urgency(job: str, setup: str) -> tuple[bool, bool]:
    """What a goal needs comes first, in case time runs out, and of that what has to compile."""
    needed = setup == "lorawave" or any(g.job == job and setup in g.others for g in GOALS)
    return not needed, setup in ("floor", "peft")


def show(job: str, setup: str, result: dict[str, Any], seconds: float) -> None:
    forms = dict(ms="{:.1f} ms", gib="{:.2f} GiB", first="first step {:.1f} s", loss="loss {:.4f}")
    forms |= dict(gradient="gradient norm {:.4g}", failed="failed:\n{}", note="\n{}")
    parts = [form.format(result[key]) for key, form in forms.items() if key in result]
    print(f"[{seconds:3.0f} s] {job}, {setup}: {', '.join(parts)}")
    if rows := result.get("kernels"):
        print(f"  {sum(r[0] for r in rows):8.2f} ms {sum(r[1] for r in rows):5} x in all")
        for ms, count, name in rows[:30]:
            name = re.sub(r"void |at::native::|\(anonymous namespace\)::", "", name)
            print(f"  {ms:8.2f} ms {count:5} x {name[:110]}")
    sys.stdout.flush()


def show_table(results: Results, jobs: list[str], setups: list[str]) -> None:
    def cell(result: dict[str, Any]) -> str:
        figures = [f"{result[key]:.1f}" for key in ("ms", "gib") if key in result]
        return "failed" if "failed" in result else ", ".join(figures)

    print(f"\n| Step: ms, peak GiB | {' | '.join(SETUPS[setup] for setup in setups)} |")
    print("|---" * (len(setups) + 1) + "|")
    for job in jobs:
        cells = [cell(results.get((job, setup), {})) for setup in setups]
        print(f"| {JOBS[job].title} | {' | '.join(cells)} |")


def show_goal(results: Results, goal: Goal) -> None:
    def figure(job: str, setup: str) -> float | None:
        return results.get((job, setup), {}).get(goal.figure)

    ours = figure(goal.job, "lorawave")
    others = {s: x for s in goal.others if (x := figure(goal.others_job or goal.job, s))}
    verdict = "not measured"
    if ours and others:
        ratio = ours / min(others.values())
        verdict = f"{ratio:.3f}, {'met' if ratio <= goal.factor else 'MISSED'}"
        if absent := [SETUPS[setup] for setup in goal.others if setup not in others]:
            verdict += f", but without {' and '.join(absent)}"
    what = "time" if goal.figure == "ms" else "memory"
    whose = SETUPS[goal.others[0]] if len(goal.others) == 1 else "the fastest peer"
    whose += f" on {JOBS[goal.others_job].title}" if goal.others_job else ""
    print(f"{JOBS[goal.job].title}: {what} at most {goal.factor} x {whose}: {verdict}")


def disagreements(results: Results, job: str) -> list[str]:
    """All set-ups have the same weights and tokens. They differ in rounding and dropout masks."""
    found = [(s, r) for s in (*PEERS, "lorawave") if "loss" in (r := results.get((job, s), {}))]
    return [
        f"{job}: the {key} is {result[key]:.4g} under {setup}, "
        f"and {found[0][1][key]:.4g} under {found[0][0]}"
        for setup, result in found
        for key, tolerance in (("loss", 0.002), ("gradient", 0.05))
        if not math.isclose(result[key], found[0][1][key], rel_tol=tolerance)
    ]


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add: Callable[..., object] = parser.add_argument
    add("--setups", nargs="+", choices=SETUPS, default=list(SETUPS))
    add("--jobs", nargs="+", choices=JOBS, default=list(JOBS))
    add("--kernels", nargs="*", choices=SETUPS, help="profile these set-ups, or else lorawave")
    add("--tiny", action="store_true", help="small models, to try the script out")
    add("--tokenizer", type=os.path.abspath, help="any tokenizer's folder, which Unsloth needs")
    add("--processes", type=int, default=os.cpu_count(), help="how many get ready at a time")
    add("--patience", type=float, default=150, help="seconds after which a first step has hung")
    add("--limit", type=float, default=math.inf, help="seconds after which to report what there is")
    return parser.parse_args()


def main() -> None:
    options, start = parse(), time.monotonic()
    import torch  # Not above: each process imports this file, and Unsloth wants to be first.

    gpu = torch.cuda.get_device_properties(0) if torch.cuda.is_available() else None
    if gpu is None and not options.tiny:
        sys.exit("Without a GPU, only --tiny runs.")
    print(f"{gpu.name if gpu else 'CPU'}, torch {torch.__version__}{', tiny' * options.tiny}")
    setups = []
    for setup in options.setups:
        if reason := obstacle(setup, gpu is not None, options.tokenizer):
            print(f"{SETUPS[setup]} is missing: {reason}.")
        else:
            setups.append(setup)
    sys.stdout.flush()

    profiled = ["lorawave"] if options.kernels == [] else options.kernels or []
    tasks = []
    for name in options.jobs:
        job = JOBS[name].tiny() if options.tiny else JOBS[name]
        for setup in filter(job.suits, setups):
            run = partial(measure, setup, job, options.tokenizer, setup in profiled)
            tasks.append(Task((name, setup), run, 2 if options.tiny else job.memory(setup)))
    tasks.sort(key=lambda task: urgency(*task.key))
    gib = gpu.total_memory / 2**30 - SPARE_GIB if gpu else math.inf
    results: Results = {}
    for key, result in run_all(tasks, gib, options.processes, options.patience, options.limit):
        results[key] = result
        show(*key, result, time.monotonic() - start)

    show_table(results, options.jobs, setups)
    print()
    for goal in GOALS:
        if goal.job in options.jobs and not options.tiny:
            show_goal(results, goal)
    if late := [" ".join(task.key) for task in tasks if task.key not in results]:
        print(f"Time ran out before: {', '.join(late)}")
    faults = [f"{' '.join(key)} failed" for key, result in results.items() if "failed" in result]
    faults += [fault for job in options.jobs for fault in disagreements(results, job)]
    sys.exit("\n".join(faults) or None)


if __name__ == "__main__":
    main()
