"""A workgroup's shared memory, which remembers who last touched each byte."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from lorawave.emulators.lanes.machine.clocks import AGENTS, IN_FLIGHT, UNWRITTEN, Clocks
from lorawave.emulators.lanes.machine.memory import WIDEST, accumulate, misaligned, pieces
from lorawave.emulators.lanes.values import I64, U8, Fault, Lanes, reinterpret

WINDOW = 1 << 24  # From the addresses of one workgroup of a cluster to the next one's.


class Access(NamedTuple):
    """One instruction's checked accesses: rows of memory seen as a table `width` bytes wide."""

    rows: Lanes
    width: int
    agents: Lanes  # one for each row
    site: int

    def of(self, table: Lanes) -> Lanes:
        return table.reshape(-1, self.width).take(self.rows, 0)

    def put(self, table: Lanes, values: Lanes) -> None:
        table.reshape(-1, self.width)[self.rows] = values

    def only(self, chosen: Lanes) -> Access:
        return Access(self.rows[chosen], self.width, self.agents[chosen], self.site)


class _History:
    """Every agent's latest stamp on each byte, for accesses that do not conflict with their like.

    Most are forgotten at the next barrier, so they wait in a log until somebody asks.
    """

    def __init__(self, agents: int, size: int) -> None:
        self._shape = agents, size
        self._table: Lanes = None
        self._log: list[tuple[Access, Lanes]] = []
        self._present: set[int] = set()

    def record(self, access: Access, stamps: Lanes) -> None:
        self._log.append((access, stamps))

    def forget(self) -> None:
        self._log.clear()
        self._present.clear()

    def by_agent(self) -> list[tuple[int, Lanes]]:
        if self._log and self._table is None:
            self._table = np.zeros(self._shape, I64)
        for access, stamps in self._log:
            table = self._table.reshape(self._shape[0], -1, access.width)
            table[access.agents, access.rows] = stamps[:, None]
            self._present.update(access.agents.tolist())
        self._log.clear()
        return [(agent, self._table[agent]) for agent in self._present]


class SharedMemory:
    """In a cluster, its addresses start at `window`. `waves` are its workgroup's, as agents."""

    def __init__(self, base: int, size: int, clocks: Clocks, rank: int = 0) -> None:
        self.window, self.waves = rank * WINDOW, clocks.waves_of(rank)
        self._base, self._size, self._clocks = base, size, clocks
        end = base + size + -size % WIDEST
        self._bytes = np.full(end, 0xFF, U8)  # A NaN in every dtype.
        self._writes = np.full(end, UNWRITTEN, I64)
        self._reads = _History(clocks.readers, end)
        self._additions = _History(clocks.readers, end)
        self._held: dict[int, Access] = {}

    def access(
        self, addresses: Lanes, size: int, alignment: int, agents: Lanes, site: int
    ) -> Access:
        """Checks bounds and alignment. `agents` is one agent, or one for each address."""
        addresses = addresses - self.window if self.window else addresses
        for address in (int(addresses.min()), int(addresses.max())):
            if not 0 <= address - self._base <= self._size - size:
                raise Fault(
                    f"out-of-bounds access of {size} bytes at byte {address - self._base} "
                    f"of shared memory ({self._size} bytes)"
                )
        if (wrong := misaligned(addresses, alignment)) is not None:
            raise Fault(
                f"misaligned access at byte {wrong - self._base} of shared memory "
                f"(address {wrong}): it needs {alignment}-byte alignment"
            )
        rows, width = pieces(addresses.astype(I64), size, alignment)
        if np.size(agents) != len(rows):
            agents = np.repeat(agents, len(rows) // np.size(agents))
        return Access(rows, width, np.atleast_1d(agents), site)

    def peek(self, access: Access, padded: bool = False) -> Lanes:
        """Reads, and leaves no trace. After a TMA copy, what is `padded` may have gaps."""
        self._check_written(access, "reads", padded)
        self._check_history(access, "reads", self._additions, "an atomic add")
        return access.of(self._bytes)

    def load(self, access: Access) -> Lanes:
        data = self.peek(access)
        self._reads.record(access, self._clocks.stamp(access.agents, access.site))
        return data

    def store(self, access: Access, values: Lanes, stamps: Lanes = None) -> None:
        """Writes. An asynchronous copy passes the `stamps` by which readers will know it."""
        data = reinterpret(values, U8).reshape(-1, access.width)
        earlier = access.of(self._writes)
        written = earlier != UNWRITTEN
        if (written & (earlier > self._clocks.settled)).any():
            racing = self._clocks.unordered(earlier * written, access.agents)
            racing &= access.of(self._bytes) != data
            self._report(access, racing, earlier, "writes", "a write")
        self._check_readers(access, "writes")
        self._check_history(access, "writes", self._additions, "an atomic add")
        if stamps is None:
            stamps = self._clocks.stamp(access.agents, access.site)
        access.put(self._bytes, data)
        access.put(self._writes, np.reshape(stamps, (-1, 1)))
        lost = access.of(self._bytes) != data
        if lost.any():
            winners = access.of(self._writes)
            lost &= winners % AGENTS != access.agents[:, None]
            self._report(access, lost, winners, "writes", "a write")

    def add(self, access: Access, values: Lanes, fetch: bool = False) -> Lanes:
        """Adds atomically. `access` has one row for each element of `values`."""
        self._check_written(access, "adds to")
        self._check_readers(access, "adds to")
        self._additions.record(access, self._clocks.stamp(access.agents, access.site))
        cells = self._bytes.view(values.dtype)
        return accumulate(cells, access.rows.reshape(values.shape), values, fetch)

    def land(self, access: Access) -> None:
        """Completes a write that was stamped as in flight."""
        access.put(self._writes, self._clocks.stamp(access.agents, access.site)[:, None])

    def hold(self, access: Access, padded: bool = False) -> Lanes:
        """Starts a read of 16-byte rows that goes on until `let_go`."""
        self._held[id(access)] = access
        return self.peek(access, padded)

    def let_go(self, access: Access, agent: int) -> None:
        """Ends a held read, which counts as `agent`'s from now on."""
        del self._held[id(access)]
        access = access._replace(agents=np.full(len(access.rows), agent))
        self._reads.record(access, self._clocks.stamp(access.agents, access.site))

    def settle(self) -> None:
        """Notes that all waves have met at a barrier."""
        self._clocks.settle()
        self._reads.forget()
        self._additions.forget()

    def _check_written(self, access: Access, verb: str, padded: bool = False) -> None:
        stamps = access.of(self._writes)
        if padded and self._clocks.known[access.agents[0], self._clocks.readers :].any():
            stamps = stamps * (stamps != UNWRITTEN)
        latest = stamps.max()
        if latest == UNWRITTEN:
            who, byte, _ = self._first(access, stamps == UNWRITTEN, stamps)
            raise Fault(f"{who} {verb} unwritten shared memory at byte {byte}")
        if latest > self._clocks.settled:
            racing = self._clocks.unordered(stamps, access.agents)
            self._report(access, racing, stamps, verb, "a write")

    def _check_readers(self, access: Access, verb: str) -> None:
        self._check_history(access, verb, self._reads, "a read")
        if self._held:
            holders = np.zeros(len(self._bytes) // WIDEST, I64)
            for held in self._held.values():
                holders[held.rows] = self._clocks.stamp(held.agents, held.site, in_flight=True)
            stamps = holders[access.rows * access.width // WIDEST, None]
            self._report(access, stamps != 0, stamps, verb, "a read")

    def _check_history(self, access: Access, verb: str, history: _History, other: str) -> None:
        for agent, table in history.by_agent():
            stamps = access.of(table)
            if stamps.max() > self._clocks.settled:
                racing = stamps > self._clocks.known[access.agents, agent, None]
                self._report(access, racing, stamps, verb, other)

    def _report(self, access: Access, racing: Lanes, stamps: Lanes, verb: str, other: str) -> None:
        if not racing.any():
            return
        who, byte, stamp = self._first(access, racing, stamps)
        cause = "is still in flight" if stamp >= IN_FLIGHT else "no barrier orders before it"
        raise Fault(
            f"race on shared memory: {who} {verb} byte {byte} after {other} by "
            f"{self._clocks.describe(stamp)} that {cause}"
        )

    def _first(self, access: Access, wrong: Lanes, stamps: Lanes) -> tuple[str, int, int]:
        row, column = np.argwhere(wrong)[0]
        byte = int(access.rows[row] * access.width + column) - self._base
        return self._clocks.name(int(access.agents[row])), byte, int(stamps[row, column])


def swizzle(addresses: Lanes, span: int) -> Lanes:
    """NVIDIA's permutation of the 16-byte chunks within each `span` bytes. 16 means none."""
    return addresses ^ (addresses >> 3 & (span - 16))
