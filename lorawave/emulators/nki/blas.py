"""Keeps NumPy's matrix products on one thread.

OpenBLAS shares even a 128 x 128 x 512 product among its threads. On a busy machine they then
spin waiting for each other, and each product takes a hundred times as long.
"""

from __future__ import annotations

import ctypes
import importlib
from collections.abc import Iterator
from contextlib import contextmanager

# NumPy's wheels rename the symbols of the OpenBLAS that they bundle.
_SYMBOLS = ("scipy_openblas_{}_num_threads64_", "openblas_{}_num_threads")


@contextmanager
def single_threaded() -> Iterator[None]:
    """Does nothing if NumPy uses another BLAS."""
    library = ctypes.CDLL(importlib.import_module("numpy._core._multiarray_umath").__file__)
    symbol = next((s for s in _SYMBOLS if hasattr(library, s.format("set"))), None)
    if symbol is None:
        yield
        return
    threads, set_threads = library[symbol.format("get")](), library[symbol.format("set")]
    set_threads(1)
    try:
        yield
    finally:
        set_threads(threads)
