"""Tensor-core instructions, and the loads and stores that feed them, after the PTX ISA."""

from __future__ import annotations

import functools
from collections.abc import Sequence

import numpy as np

from lorawave.emulators.lanes.machine.matrix import MMA_M16N8, MMA_TF32, nvidia_rows, truncated
from lorawave.emulators.lanes.machine.shared import Access, swizzle
from lorawave.emulators.lanes.machine.team import Team
from lorawave.emulators.lanes.ptx.syntax import Statement
from lorawave.emulators.lanes.ptx.table import (
    ADDRESS,
    ANY,
    SHARED,
    TYPES,
    WORD,
    Form,
    Slot,
    instruction,
)
from lorawave.emulators.lanes.values import (
    F32,
    F64,
    FLOAT8,
    I16,
    I32,
    I64,
    DType,
    Fault,
    Lanes,
    reinterpret,
    stack,
)

_MATRICES = rf"\.sync\.aligned(?:\.m8n8)?\.x([124])(\.trans)?(?:\.m8n8)?\.{SHARED}\.b16"
_SWIZZLE_SPANS = (16, 128, 64, 32)  # by the top two bits of a descriptor


def _matrix_rows(team: Team, address: Lanes, count: int) -> Access:
    """Lanes 8i to 8i + 7 give the addresses of the 16-byte rows of matrix i."""
    team.require_whole_waves("ldmatrix or stmatrix")
    addresses = team.gather(address).reshape(-1, 32)[:, : 8 * count].ravel()
    return team.workgroup.shared.access(addresses, 16, 16, team.active.distinct_waves, team.site)


@instruction(rf"ldmatrix{_MATRICES}")
def _load_matrices(statement: Statement, number: str, transposed: str | None) -> Form:
    """Lane l receives elements 2l and 2l + 1 of each matrix, in row-major order."""
    count = int(number)

    def run(team: Team, address: Lanes) -> Lanes:
        data = team.workgroup.shared.load(_matrix_rows(team, address, count))
        matrices = data.view(I16).reshape(-1, count, 8, 8)
        pairs = reinterpret(matrices.swapaxes(2, 3) if transposed else matrices, I32)
        return team.scatter(pairs.reshape(-1, count, 32).swapaxes(1, 2).reshape(-1, count)).T

    return Form(run, [ADDRESS], Slot(I32, count))


@instruction(rf"stmatrix{_MATRICES}", since=90)
def _store_matrices(statement: Statement, number: str, transposed: str | None) -> Form:
    count = int(number)

    def run(team: Team, address: Lanes, registers: Sequence[Lanes]) -> None:
        access = _matrix_rows(team, address, count)
        pairs = team.gather(stack(team.size, registers)).reshape(-1, 32, count).swapaxes(1, 2)
        matrices = reinterpret(pairs, I16).reshape(-1, count, 8, 8)
        team.workgroup.shared.store(access, matrices.swapaxes(2, 3) if transposed else matrices)

    return Form(run, [ADDRESS, Slot(I32, count)])


@instruction(r"mma\.sync\.aligned\.m16n8k(8)\.row\.col\.f32\.(f16)\.f16\.f32")
@instruction(r"mma\.sync\.aligned\.m16n8k(16)\.row\.col\.f32\.(bf16|f16)\.\2\.f32", since=80)
def _mma(statement: Statement, depth: str, kind: str) -> Form:
    dtype, k = TYPES[kind], int(depth)

    def run(team: Team, *operands: Sequence[Lanes]) -> Lanes:
        a, b, c = (stack(team.size, registers) for registers in operands)
        return MMA_M16N8[k](team, a.view(dtype), b.view(dtype), c).T

    return Form(run, [Slot(I32, k // 4), Slot(I32, k // 8), Slot(F32, 4)], Slot(F32, 4))


@instruction(r"mma\.sync\.aligned\.m16n8k8\.row\.col\.f32\.tf32\.tf32\.f32", since=80)
def _mma_tf32(statement: Statement) -> Form:
    """It ignores an operand's low 13 bits."""

    def run(team: Team, *operands: Sequence[Lanes]) -> Lanes:
        a, b, c = (stack(team.size, registers) for registers in operands)
        a, b = ((x & -1 << 13).view(F32) for x in (a, b))
        return MMA_TF32(team, a, b, c).T

    return Form(run, [Slot(I32, 4), Slot(I32, 2), Slot(F32, 4)], Slot(F32, 4))


@functools.lru_cache(maxsize=1024)
def _chunk_addresses(descriptor: int, size: int, transposed: bool) -> Lanes:
    """Where an operand of `size` (M or N) by 32 bytes (K) lies, in the ISA's canonical layouts.

    Eight elements along the major axis make a 16-byte chunk. The result is indexed by
    [mn, k // 8] for a K-major operand, and by [mn // 8, k] for a transposed one.
    """
    start, leading, stride = ((descriptor >> bit & 0x3FFF) << 4 for bit in (0, 16, 32))
    span = _SWIZZLE_SPANS[descriptor >> 62 & 3]
    if descriptor >> 49 & 7:
        raise Fault("the emulator does not know wgmma descriptors with a base offset")
    if not transposed:
        mn, chunk = np.ogrid[:size, :2]
        offsets = mn % 8 * span + mn // 8 * stride + chunk * (leading if span == 16 else 16)
    else:
        chunk, k = np.ogrid[: size // 8, :16]
        along_mn, along_k = (stride, leading) if span == 16 else (leading, stride)
        offsets = chunk * 16 % span + chunk * 16 // span * along_mn
        offsets = offsets + k % 8 * span + k // 8 * along_k
    return swizzle(start + offsets, span).ravel()


def _read_operand(
    team: Team, descriptor: Lanes, size: int, transposed: bool, dtype: DType, readers: Lanes
) -> Lanes:
    """The [size, K] matrix behind a descriptor. The read lasts until its group is waited for."""
    shared, clocks, waves = team.workgroup.shared, team.workgroup.clocks, team.active.distinct_waves
    addresses = _chunk_addresses(team.uniform(descriptor, "a wgmma descriptor"), size, transposed)
    access = shared.access(addresses + shared.window, 16, 16, readers, team.site)
    matrix = shared.hold(access, padded=True).view(dtype).astype(F32)

    def finish(_: Lanes) -> None:
        cores = clocks.tensor_cores(waves[0])
        shared.let_go(access, cores)
        clocks.known[waves, cores] = clocks.tick()

    team.queues["wgmma"].start(team.active.lanes[:1], finish)
    if transposed:
        matrix = matrix.reshape(size // 8, 16, 8).swapaxes(1, 2)
    return matrix.reshape(size, -1).astype(F64)


_WGMMA = r"wgmma\.mma_async\.sync\.aligned\.m64n(\d+)"


@instruction(rf"{_WGMMA}k16\.f32\.(bf16|f16)\.(\2)", since=90, until=90)
@instruction(rf"{_WGMMA}k32\.f32\.(e4m3|e5m2)\.(e4m3|e5m2)", since=90, until=90)
def _wgmma(statement: Statement, columns: str, *kinds: str) -> Form:
    """Float8 operands have no flags that transpose them. Their sum is exact here."""
    n, (dtype, other) = int(columns), ((TYPES | FLOAT8)[kind] for kind in kinds)
    narrow = dtype.itemsize == 1
    if n % 8 or not 8 <= n <= 256:
        raise Fault(f"wgmma's N is a multiple of 8 up to 256, not {n}")
    in_registers = len(statement.operands) > 1 and len(statement.operands[1]) > 1
    if narrow and in_registers:
        raise Fault("the emulator knows float8 operands of wgmma only in shared memory")

    def run(team: Team, old: Sequence[Lanes], a: Lanes, b: Lanes, *options: Lanes) -> Lanes:
        if team.active.count != 128:
            raise Fault("wgmma under divergent control flow: it needs a whole warp group")
        keep, scale_a, scale_b, *flips = (team.uniform(x, "an option of wgmma") for x in options)
        flips = flips or [0]
        # Each warp reads its own 16 rows of A, but all four read B.
        clocks, waves = team.workgroup.clocks, team.active.distinct_waves
        cores = clocks.tensor_cores(waves[0])
        clocks.known[cores] = clocks.known[waves].min(0)
        if in_registers:
            left = nvidia_rows(4, 16).assemble(stack(team.size, a).view(dtype))[0]
        else:
            left = _read_operand(team, a, 64, bool(flips[0]), dtype, waves)
        right = _read_operand(team, b, n, bool(flips[-1]), other, cores)
        result = nvidia_rows(4, n).distribute(scale_a * scale_b * left @ right.T)
        if keep:
            result += stack(team.size, old)
        return truncated(result.T)

    a_slot, options = (Slot(I32, 4), 3) if in_registers else (Slot(I64), 2 if narrow else 4)
    inputs = [a_slot, Slot(I64), ANY, *[WORD] * options]
    return Form(run, inputs, Slot(F32, n // 2), accumulates=True, per_warp_group=True)
