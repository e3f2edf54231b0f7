"""Global memory: the host's own, behind bounds checks."""

from __future__ import annotations

import ctypes
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from lorawave.emulators.lanes.values import U8, Fault, Lanes, reinterpret

WIDEST = 16  # bytes that one piece of an access moves at most


class Region(NamedTuple):
    """The memory of one tensor."""

    name: str
    address: int
    nbytes: int
    writable: bool


def misaligned(addresses: Lanes, alignment: int) -> int | None:
    """The first address that is no multiple of `alignment`, if there is one."""
    if not int(np.bitwise_or.reduce(addresses)) & (alignment - 1):
        return None
    return int(addresses[addresses % alignment != 0][0])


def pieces(addresses: Lanes, size: int, alignment: int) -> tuple[Lanes, int]:
    """Cuts accesses into aligned pieces: their row numbers in a table of that width, and it."""
    width = min(alignment, size & -size, WIDEST)
    rows = addresses >> (width.bit_length() - 1)
    if width < size:
        rows = (rows[:, None] + np.arange(size // width)).ravel()
    return rows, width


def accumulate(cells: Lanes, indices: Lanes, values: Lanes, fetch: bool) -> Lanes:
    """Adds to `cells` in order. With `fetch`, returns what each addition found there."""
    found = np.zeros_like(values)
    if fetch:
        for position, index in np.ndenumerate(indices):
            found[position] = cells[index]
            cells[index] += values[position]
    else:
        np.add.at(cells, indices.ravel(), values.ravel())
    return found


class _Window:
    """A region's bytes, widened to multiples of `WIDEST` so that they reshape into rows."""

    def __init__(self, region: Region) -> None:
        self.region = region
        self.low, self.high = region.address, region.address + region.nbytes
        self.start = self.low - self.low % WIDEST
        length = self.high + -self.high % WIDEST - self.start
        host = (ctypes.c_char * length).from_address(self.start)
        self.bytes = np.frombuffer(memoryview(host), U8)


class GlobalMemory:
    """Each method takes one address per access, and moves one row of data for each."""

    def __init__(self, regions: Sequence[Region]) -> None:
        self._regions = list(regions)
        self._readable = [_Window(region) for region in regions if region.nbytes]
        self._writable = [window for window in self._readable if window.region.writable]

    def load(self, addresses: Lanes, size: int, alignment: int) -> Lanes:
        data = np.empty((len(addresses), size), U8)
        for window, chosen in self._locate(addresses, size, alignment, "load"):
            rows, width = pieces(addresses[chosen] - window.start, size, alignment)
            data[chosen] = window.bytes.reshape(-1, width).take(rows, 0).reshape(-1, size)
        return data

    def store(self, addresses: Lanes, values: Lanes, alignment: int) -> None:
        data = reinterpret(values, U8)
        size = data.shape[1]
        for window, chosen in self._locate(addresses, size, alignment, "store"):
            rows, width = pieces(addresses[chosen] - window.start, size, alignment)
            window.bytes.reshape(-1, width)[rows] = data[chosen].reshape(-1, width)

    def add(self, addresses: Lanes, values: Lanes, fetch: bool = False) -> Lanes:
        found = np.empty_like(values)
        size = values.itemsize * values.shape[1]
        for window, chosen in self._locate(addresses, size, size, "atomic add"):
            rows, _ = pieces(addresses[chosen] - window.start, size, values.itemsize)
            cells, indices = window.bytes.view(values.dtype), rows.reshape(-1, values.shape[1])
            found[chosen] = accumulate(cells, indices, values[chosen], fetch)
        return found

    def _locate(
        self, addresses: Lanes, size: int, alignment: int, action: str
    ) -> list[tuple[_Window, Lanes]]:
        """Checks the accesses, and says which of them go to which window."""
        if not len(addresses):
            return []
        if (address := misaligned(addresses, alignment)) is not None:
            place = self._describe(address)
            raise Fault(
                f"misaligned global {action} at {place}: it needs {alignment}-byte alignment"
            )
        windows = self._readable if action == "load" else self._writable
        low, high = int(addresses.min()), int(addresses.max()) + size
        for window in windows:
            if window.low <= low and high <= window.high:
                return [(window, slice(None))]
        parts, left = [], np.ones(len(addresses), bool)
        for window in windows:
            chosen = left & (addresses >= window.low) & (addresses <= window.high - size)
            parts.append((window, chosen))
            left &= ~chosen
        if not left.any():
            return parts
        address = int(addresses[left][0])
        for window in self._readable:
            if window.low <= address <= window.high - size:
                raise Fault(f"global {action} to `{window.region.name}`, which is not writable")
        raise Fault(f"out-of-bounds global {action} of {size} bytes at {self._describe(address)}")

    def _describe(self, address: int) -> str:
        """An address, relative to the nearest region."""

        def distance(region: Region) -> int:
            return max(region.address - address, address + 1 - region.address - region.nbytes, 0)

        if not self._regions:
            return f"address {address:#x}"
        region = min(self._regions, key=distance)
        return f"byte {address - region.address} of `{region.name}` ({region.nbytes} bytes)"
