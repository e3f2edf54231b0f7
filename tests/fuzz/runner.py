"""Runs generated kernels, each in a worker process that may crash or hang.

python -m tests.fuzz --seeds 0:500 --places cpu,rotate --jobs 2
python -m tests.fuzz --seeds 0:2000 --places interpreter --gradients
python -m tests.fuzz --show 17
"""

import argparse
import collections
import multiprocessing
import multiprocessing.connection
import time
import traceback

import torch

from lorawave import KernelError
from lorawave.codegen.targets import GPUS

from ..conftest import Place
from .case import Case, WrongResult
from .gradients import check_gradients
from .kernels import generate
from .lowered import lowered


def attempt(seed, name, verbose, gradients):
    """Gives an outcome (right, skipped, wrong or error) and what to say about it."""
    try:
        case = generate(seed)
        if name == "lowered":
            refusal = case.check(wrap=lambda kernel: lowered(kernel, seed))
        else:
            with Place(name).active() as place:
                refusal = (check_gradients if gradients else Case.check)(case, place.device)
    except WrongResult as error:
        return "wrong", str(error)
    except Exception as error:
        if verbose:
            return "error", traceback.format_exc()
        frame = traceback.extract_tb(error.__traceback__)[-1]
        origin = "" if isinstance(error, KernelError) else f" at {frame.filename}:{frame.lineno}"
        return "error", f"{type(error).__name__}{origin}: {' '.join(str(error).split())[:300]}"
    return ("skipped", refusal.message) if refusal else ("right", "")


def serve(connection):
    torch.set_num_threads(1)
    while True:
        connection.send(attempt(*connection.recv()))


class Worker:
    def __init__(self):
        context = multiprocessing.get_context("spawn")
        self.connection, theirs = context.Pipe()
        self.process = context.Process(target=serve, args=(theirs,), daemon=True)
        self.process.start()
        theirs.close()

    def begin(self, task, timeout):
        self.task, self.deadline = task, time.monotonic() + timeout
        self.connection.send(task)

    def outcome(self):
        """None while the task is running."""
        if not self.connection.poll():
            return ("hung", "no answer in time") if time.monotonic() > self.deadline else None
        try:
            return self.connection.recv()
        except (EOFError, OSError):
            self.process.join()
            return "crashed", f"exit code {self.process.exitcode}"

    def stop(self):
        self.process.kill()
        self.process.join()


def outcomes(tasks, jobs, timeout):
    """Yields each task with its outcome, as they finish."""
    tasks, idle, busy = collections.deque(tasks), [], []
    while tasks or busy:
        while tasks and len(busy) < jobs:
            busy.append(idle.pop() if idle else Worker())
            busy[-1].begin(tasks.popleft(), timeout)
        multiprocessing.connection.wait([worker.connection for worker in busy], 1)
        for worker in list(busy):
            if found := worker.outcome():
                busy.remove(worker)
                poisoned = found[0] == "error" and worker.task[1].startswith("cuda")
                if poisoned or found[0] in ("hung", "crashed"):
                    worker.stop()
                else:
                    idle.append(worker)
                yield worker.task, found
    for worker in idle:
        worker.stop()


def seeds(text):
    ranges = (part.partition(":") for part in text.split(","))
    return [n for first, _, end in ranges for n in range(int(first), int(end or int(first) + 1))]


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.fuzz")
    parser.add_argument("--seeds", type=seeds, default="0:100", help="such as 0:500 or 3,17,40:50")
    parser.add_argument(
        "--places",
        default="cpu,rotate",
        help="cpu, cuda, cuda:sm_80, a target to emulate such as trn2, "
        "rotate (one GPU target for each seed), or lowered (the interpreter after the passes)",
    )
    parser.add_argument("--gradients", action="store_true", help="check the derived kernels")
    parser.add_argument("--jobs", type=int, default=1)
    parser.add_argument("--timeout", type=float, default=180, help="seconds for one kernel")
    parser.add_argument("--verbose", action="store_true", help="print tracebacks")
    parser.add_argument("--show", type=int, metavar="SEED", help="print a kernel and stop")
    options = parser.parse_args()
    if options.show is not None:
        print(generate(options.show))
        return 0
    flags = options.verbose, options.gradients
    tasks = [
        (seed, list(GPUS)[seed % len(GPUS)] if name == "rotate" else name, *flags)
        for seed in options.seeds
        for name in options.places.split(",")
    ]
    counts = collections.Counter()
    for (seed, name, *_), (outcome, detail) in outcomes(tasks, options.jobs, options.timeout):
        counts[outcome] += 1
        if outcome != "right":
            print(f"seed {seed} on {name}: {outcome}: {detail}", flush=True)
    print(", ".join(f"{count} {outcome}" for outcome, count in counts.most_common()))
    return int(not set(counts) <= {"right", "skipped"})
