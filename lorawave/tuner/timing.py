"""Times launches in turn, so that a drifting clock or a busy machine favours none of them."""

from __future__ import annotations

import statistics
import time
from collections.abc import Callable, Sequence

import torch

from lorawave.runtime.private import keep_busy

Run = Callable[[], None]

_WARM_UP = 0.2  # Seconds. The clock has fallen while the candidates compiled.
_SECONDS = 0.1  # For each launch's samples, within the next two bounds.
_FEWEST, _MOST = 7, 50
_HOPELESS = 3  # A launch that is so many times slower than the best gets no more samples.
_LEAD_CYCLES = 400_000  # Long enough for the host to queue a launch.


class Timer:
    """Wall time on the CPU. Noise only adds to it, so the least sample counts."""

    margin = 0.05  # A smaller gain is taken for noise.

    def __init__(self, reset: Run) -> None:
        self.reset = reset

    def compare(self, runs: Sequence[Run]) -> list[float]:
        """Seconds for each. Every launch starts from the same data."""
        start = time.perf_counter()
        while time.perf_counter() - start < _WARM_UP:
            self.sample([runs[0]] * 3)
        first = self.sample([*runs, *runs])
        seconds = list(map(min, first, first[len(runs) :]))
        best = max(min(seconds), 1e-9)
        close = [n for n, each in enumerate(seconds) if each <= _HOPELESS * best]
        rounds = min(max(int(_SECONDS / best), _FEWEST), _MOST)
        order = [n for turn in range(rounds) for n in (close[::-1] if turn % 2 else close)]
        samples = self.sample([runs[n] for n in order])
        for n in close:
            seconds[n] = self.summary([each for m, each in zip(order, samples) if m == n])
        return seconds

    def summary(self, samples: list[float]) -> float:
        return min(samples)

    def sample(self, runs: Sequence[Run]) -> list[float]:
        seconds = []
        for run in runs:
            self.reset()
            start = time.perf_counter()
            run()
            seconds.append(time.perf_counter() - start)
        return seconds


class GpuTimer(Timer):
    """The median time between two events, with a cold L2 cache and without the host's share."""

    margin = 0.02

    def __init__(self, reset: Run, device: torch.device) -> None:
        super().__init__(reset)
        cached = torch.cuda.get_device_properties(device).L2_cache_size
        self.device = device
        self.filler = torch.zeros(max(cached, 1 << 24) // 2, dtype=torch.float32, device=device)

    def summary(self, samples: list[float]) -> float:
        return statistics.median(samples)

    def sample(self, runs: Sequence[Run]) -> list[float]:
        events = [[torch.cuda.Event(enable_timing=True) for _ in range(2)] for _ in runs]
        with torch.cuda.device(self.device):
            for run, (start, end) in zip(runs, events):
                self.reset()
                self.filler.max()  # Reading twice the cache's size leaves nothing to write back.
                keep_busy(_LEAD_CYCLES)
                start.record()
                run()
                end.record()
            torch.cuda.current_stream().synchronize()
        return [start.elapsed_time(end) / 1e3 for start, end in events]
