"""Ratios over lengths and model widths, to find the shapes that fall off a cliff."""

import statistics
from collections.abc import Iterator, Sequence
from functools import partial

from measure import BRIEF_TIME, Result, Row
from workloads import attention, lora

LENGTHS = (512, 777, 1024, 1531, 2048, 3001, 4096, 6143, 8192, 12289, 16384)
WIDTHS = (576, 768, 896, 1024, 1536, 2048, 2560, 3584, 4096, 5120, 8192)
CLIFF = 1.25


def _rows() -> Iterator[Row]:
    for length in LENGTHS:
        shape = round(LENGTHS[-1] / length), 16, length, 128
        name = f"sweep: attention {'x'.join(map(str, shape))}, with backward"
        make = partial(attention, shape=shape, backward=True)
        yield Row("cuda", name, None, make, BRIEF_TIME, "lengths", length)
    for width in WIDTHS:
        name = f"sweep: LoRA 8192x{width}x{width}, dropout 0.1, with backward"
        make = partial(lora, shape=(8192, width, width), backward=True, dropout=0.1)
        yield Row("cuda", name, None, make, BRIEF_TIME, "widths", width)


ROWS = list(_rows())


def cliffs(results: Sequence[Result]) -> Iterator[str]:
    """The points whose ratio is more than 25% worse than the mean of their neighbours'."""
    for series in ("lengths", "widths"):
        points = [(r.name, r.ratio) for r in results if r.series == series and r.ratio]
        for n, (name, ratio) in enumerate(points):
            near = [points[m][1] for m in (n - 1, n + 1) if 0 <= m < len(points)]
            if near and ratio > CLIFF * statistics.mean(near):
                yield f"{name}: {ratio:.2f} beside {' and '.join(f'{x:.2f}' for x in near)}"
