"""`lw.autotune`: finds a kernel's fastest tile sizes, stages and waves on this machine.

space     proposes candidates
sandbox   copies what a kernel writes, and compares results
timing    times launches
search    compiles, checks and times the candidates, and picks the winner
"""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from lorawave.dsl.errors import ArgumentError
from lorawave.jit import Kernel
from lorawave.tuner.search import TRIALS, Search


def autotune(
    kernel: Kernel,
    /,
    *args: Any,
    file: str | os.PathLike[str] | None = None,
    space: Mapping[Any, Sequence[int]] | None = None,
    trials: int = TRIALS,
    **kwargs: Any,
) -> Kernel:
    """A copy of the kernel with the fastest choices for these arguments, which stay untouched.

    `space` lists the values to combine, by axis, tile symbol, "stages" or "waves". Without it, a
    search of at most `trials` candidates starts from the target's own choice. The winner is added
    to `file`, for `kernel.tuned(file)`.
    """
    if not isinstance(kernel, Kernel):
        raise ArgumentError(
            f"lw.autotune takes a function decorated with @lw.kernel, not {kernel!r}."
        )
    search = Search(kernel, kernel._definition.flatten(args, kwargs))
    return search.run(space, trials, None if file is None else Path(file)).kernel
