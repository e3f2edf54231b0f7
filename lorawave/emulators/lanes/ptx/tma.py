"""Hopper's tensor memory accelerator: tensor maps, and tiled copies through them.

A copy moves its bytes when it is issued. The clocks then keep readers away from a load's
destination, and writers from a store's source, until they have waited for it.
"""

from __future__ import annotations

import functools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from lorawave.emulators.lanes.machine.shared import Access, SharedMemory, swizzle
from lorawave.emulators.lanes.machine.team import Team
from lorawave.emulators.lanes.ptx.syntax import Statement
from lorawave.emulators.lanes.ptx.table import (
    ADDRESS,
    ORDERING,
    SHARED,
    TYPES,
    WORD,
    Form,
    Slot,
    instruction,
)
from lorawave.emulators.lanes.values import U8, DType, Fault, Lanes, stack

_MAP_BYTES = 128
# The hardware's encoding is not public, so this one is the emulator's own.
_ENCODING = np.dtype(
    [
        ("global_address", "u8"),
        ("global_stride", "u8", 4),
        ("global_dim", "u4", 5),
        ("box_dim", "u4", 5),
        ("element_stride", "u4", 5),
        ("rank", "u4"),
        ("elemtype", "u4"),
        ("swizzle_mode", "u4"),
        ("interleave_layout", "u4"),
        ("fill_mode", "u4"),
        ("unused", "u8"),
    ]
)
_ELEMENTS = ("u8", "u16", "u32", "s32", "u64", "s64", "f16", "f32", "f32", "f64", "bf16")
_SWIZZLE_SPANS = (16, 32, 64, 128)


class _TensorMap(NamedTuple):
    """Axes run from the innermost outwards, and strides are in bytes."""

    address: int
    dtype: DType
    span: int
    sizes: list[int]
    strides: list[int]
    box: list[int]

    def elements(self, corner: Sequence[int]) -> tuple[Lanes, Lanes]:
        """The addresses of a box's elements that are in range, and a mask of which they are."""
        if corner[0] * self.dtype.itemsize % 16:
            raise Fault(f"misaligned TMA box: element {corner[0]} of a row is not 16-byte aligned")
        addresses, inside = np.array(self.address), np.array(True)
        for start, length, size, stride in zip(corner, self.box, self.sizes, self.strides):
            positions = np.arange(start, start + length)
            addresses = np.add.outer(positions * stride, addresses)
            inside = np.logical_and.outer((positions >= 0) & (positions < size), inside)
        return addresses[inside], inside.ravel()

    def in_shared(self, shared: SharedMemory, team: Team, address: int, wave: int) -> Access:
        if address % 128:
            raise Fault(f"misaligned TMA box: shared address {address} is no multiple of 128")
        nbytes = int(np.prod(self.box)) * self.dtype.itemsize
        chunks = swizzle(np.arange(address, address + nbytes, 16), self.span)
        return shared.access(chunks, 16, 16, wave, team.site)


def _require(condition: object, rule: str) -> None:
    if not condition:
        raise Fault(f"invalid tensor map: {rule}")


@functools.lru_cache(maxsize=256)
def _decode(encoded: bytes, rank: int) -> _TensorMap:
    fields = dict(zip(_ENCODING.names or (), np.frombuffer(encoded, _ENCODING)[0].item()))
    _require(fields["rank"] + 1 == rank, f"its rank is {fields['rank'] + 1}, the copy's {rank}")
    _require(fields["elemtype"] < len(_ELEMENTS), f"unknown element type {fields['elemtype']}")
    _require(fields["swizzle_mode"] < 4, f"unknown swizzle mode {fields['swizzle_mode']}")
    dtype, span = TYPES[_ELEMENTS[fields["elemtype"]]], _SWIZZLE_SPANS[fields["swizzle_mode"]]
    sizes, box = fields["global_dim"][:rank].tolist(), fields["box_dim"][:rank].tolist()
    address, strides = fields["global_address"], fields["global_stride"][: rank - 1].tolist()
    row = box[0] * dtype.itemsize
    _require(address % 16 == 0, f"the address {address:#x} must be a multiple of 16")
    _require(all(s % 16 == 0 for s in strides), f"the strides {strides} must be multiples of 16")
    _require(all(s < 1 << 40 for s in strides), f"the strides {strides} must be below 2^40")
    _require(all(sizes), f"the sizes {sizes} must be positive")
    _require(all(0 < n <= 256 for n in box), f"the sides of the box {box} must be 1 to 256")
    _require(row % 16 == 0, f"a row of the box must be a multiple of 16 bytes, not {row}")
    _require(span in (16, row), f"a row of the box must fill the {span}-byte swizzle, not {row}")
    _require((fields["element_stride"][:rank] == 1).all(), "element strides must be 1")
    _require(not fields["interleave_layout"], "the emulator does not know interleaved layouts")
    _require(not fields["fill_mode"], "the emulator only fills with zeros")
    return _TensorMap(address, dtype, span, sizes, [dtype.itemsize, *strides], box)


def _copies(
    team: Team, tensor: Sequence[Lanes], *addresses: Lanes
) -> Iterator[tuple[int, int, _TensorMap, list[int], list[int]]]:
    """For each active thread: its lane, its wave, the map, the box's corner and `addresses`."""
    columns = [team.gather(x).tolist() for x in (*tensor, *addresses)]
    for lane, wave, at, *rest in zip(team.active.lanes, team.active.waves, *columns):
        rank = len(tensor) - 1
        encoded = team.workgroup.memory.load(np.array([at]), _MAP_BYTES, 64).tobytes()
        yield lane, wave, _decode(encoded, rank), rest[:rank], rest[rank:]


@instruction(rf"tensormap\.replace\.tile\.(\w+)\.(global|{SHARED})\.b1024\.(b32|b64)", since=90)
def _replace(statement: Statement, name: str, space: str, kind: str) -> Form:
    fields = _ENCODING.fields
    if (
        fields is None
        or name not in fields
        or fields[name][0].base.itemsize != TYPES[kind].itemsize
    ):
        raise Fault(f"a tensor map has no field {name} of type {kind}")
    field, offset = fields[name][:2]
    size = field.base.itemsize

    def run(team: Team, address: Lanes, *operands: Lanes) -> None:
        axis = team.uniform(operands[0], "the axis") if field.shape else 0
        if not 0 <= axis * size < field.itemsize:
            raise Fault(f"a tensor map's {name} has no axis {axis}")
        if (team.gather(address) % _MAP_BYTES).any():
            raise Fault(f"misaligned tensor map: it needs {_MAP_BYTES}-byte alignment")
        value = stack(team.size, operands[-1:])
        team.store(space != "global", address + offset + axis * size, value, size)

    return Form(run, [ADDRESS, *[WORD] * len(field.shape), Slot(TYPES[kind])])


@instruction(
    rf"tensormap\.cp_fenceproxy\.global\.{SHARED}\.tensormap::generic{ORDERING}\.sync\.aligned",
    since=90,
)
def _publish(statement: Statement) -> Form:
    def run(team: Team, to: Lanes, source: Lanes, size: Lanes) -> None:
        team.require_whole_waves("tensormap.cp_fenceproxy")
        team.store(False, to, team.load(True, source, U8, _MAP_BYTES, _MAP_BYTES), _MAP_BYTES)

    return Form(run, [ADDRESS, ADDRESS, WORD])


@instruction(
    rf"cp\.async\.bulk\.tensor\.([1-5])d\.{SHARED}\.global(?:\.tile)?\.mbarrier::complete_tx::bytes"
    r"(\.multicast::cluster)?",
    since=90,
)
def _load(statement: Statement, rank: str, multicast: str | None) -> Form:
    """A multicast goes to the same places in each workgroup that has a bit in its mask."""

    def run(team: Team, to: Lanes, tensor: Sequence[Lanes], *rest: Lanes) -> None:
        workgroup, clocks = team.workgroup, team.workgroup.clocks
        for _, wave, tensor_map, corner, (at, signal, *mask) in _copies(team, tensor, to, *rest):
            addresses, inside = tensor_map.elements(corner)
            size, bits = tensor_map.dtype.itemsize, mask[0] if mask else 1 << workgroup.rank
            data = np.zeros(len(inside), f"u{size}")
            data[inside] = workgroup.memory.load(addresses, size, size).view(data.dtype)[:, 0]
            for receiver in (n for n in range(16) if bits >> n & 1):
                shared, barriers, visits = workgroup.cluster.member(receiver)
                moved = shared.window - workgroup.shared.window
                barrier = barriers.mbarrier(team, signal + moved, np.array([wave]))
                stamp = clocks.stamp(barrier.agent, team.site)
                shared.store(tensor_map.in_shared(shared, team, at + moved, wave), data, stamp)
                visits |= {barrier.agent: stamp} if moved else {}
                released = clocks.release([wave])
                released[barrier.agent] = clocks.tick()
                barrier.update(released, nbytes=-data.nbytes)

    mask = [Slot(TYPES["u16"])] * bool(multicast)
    return Form(run, [ADDRESS, Slot(None, int(rank), address=True), ADDRESS, *mask])


def _hold_until_waited_for(team: Team, access: Access, lane: int, wave: int) -> None:
    shared = team.workgroup.shared
    team.queues["bulk"].start(np.array([lane]), lambda _: shared.let_go(access, wave))


_OUTWARD = rf"async\.bulk\.tensor\.([1-5])d\.global\.{SHARED}"


@instruction(rf"cp\.{_OUTWARD}()(?:\.tile)?\.bulk_group", since=90)
@instruction(rf"cp\.reduce\.{_OUTWARD}(\.add)(?:\.tile)?\.bulk_group", since=90)
def _store(statement: Statement, rank: str, adds: str) -> Form:
    def run(team: Team, tensor: Sequence[Lanes], source: Lanes) -> None:
        memory, shared = team.workgroup.memory, team.workgroup.shared
        for lane, wave, tensor_map, corner, (at,) in _copies(team, tensor, source):
            if min(corner) < 0:
                raise Fault(f"a TMA store cannot start at the negative coordinates {corner}")
            addresses, inside = tensor_map.elements(corner)
            access = tensor_map.in_shared(shared, team, at, wave)
            data = shared.hold(access).view(tensor_map.dtype).reshape(-1, 1)[inside]
            if adds:
                memory.add(addresses, data)
            else:
                memory.store(addresses, data, data.itemsize)
            _hold_until_waited_for(team, access, lane, wave)

    return Form(run, [Slot(None, int(rank), address=True), ADDRESS])
