# mypy: ignore-errors
"""NKI source. Each function is copied into the emitted modules that call it, and never imported."""

import math

import nki.isa as nisa
import nki.language as nl
import nki.lnc as lnc


class Number:
    """A scalar of the device: a multiple of `step` in [low, high]. What that decides is free."""

    def __init__(self, scalar, low, high, step=1):
        self.scalar, self.low, self.high, self.step = scalar, low, high, step

    def __add__(self, other):
        (low, high), step = ends(other), math.gcd(self.step, factor(other))
        return Number(self.scalar + raw(other), self.low + low, self.high + high, step)

    def __sub__(self, other):
        (low, high), step = ends(other), math.gcd(self.step, factor(other))
        return Number(self.scalar - raw(other), self.low - high, self.high - low, step)

    def __rsub__(self, other):
        step = math.gcd(self.step, other)
        return Number(raw(other) - self.scalar, other - self.high, other - self.low, step)

    def __mul__(self, other):
        corners, step = [x * y for x in ends(self) for y in ends(other)], self.step * factor(other)
        return Number(self.scalar * raw(other), min(corners), max(corners), step)

    def __neg__(self):
        return 0 - self

    def __floordiv__(self, other):
        return quotient(self, other)

    def __rfloordiv__(self, other):
        return quotient(other, self)

    def __mod__(self, other):
        return remainder(self, other)

    def __rmod__(self, other):
        return remainder(other, self)

    def __lt__(self, other):
        return ordered(self, other, strictly=True)

    def __le__(self, other):
        return ordered(self, other, strictly=False)

    def __gt__(self, other):
        return ordered(other, self, strictly=True)

    def __ge__(self, other):
        return ordered(other, self, strictly=False)

    def __eq__(self, other):
        return Number(self.scalar == raw(other), 0, 1)

    def __ne__(self, other):
        return Number(self.scalar != raw(other), 0, 1)

    __radd__, __rmul__ = __add__, __mul__


class Moved:
    """`fixed + unit * by`, where `fixed` is an integer or a sequence, and `by` may be a Number."""

    def __init__(self, fixed, unit, by):
        self.fixed, self.unit, self.by = fixed, unit, by


def ends(value):
    return (value.low, value.high) if isinstance(value, Number) else (value, value)


def raw(value):
    return value.scalar if isinstance(value, Number) else wrap(value, 32)


def factor(value):
    return value.step if isinstance(value, Number) else abs(value)


def checked(value):
    """For a product with a size or an argument, which only their values show to be small."""
    fits = not isinstance(value, Number) or max(-value.low, value.high) < 2**30
    assert fits, "an index or a loop's bound reaches 2**30"
    return value


def ordered(a, b, strictly):
    if ends(a)[1] + strictly <= ends(b)[0] or ends(a)[0] + strictly > ends(b)[1]:
        return ends(a)[1] + strictly <= ends(b)[0]
    return Number(raw(a) < raw(b) if strictly else raw(a) <= raw(b), 0, 1)


def least(a, b):
    if ends(a)[1] <= ends(b)[0] or ends(b)[1] <= ends(a)[0]:
        return a if ends(a)[1] <= ends(b)[0] else b
    scalar = nisa.scalar_alu(data1=raw(a), data2=raw(b), op=nl.minimum)
    return Number(scalar, *map(min, ends(a), ends(b)))


def most(a, b):
    if ends(a)[0] >= ends(b)[1] or ends(b)[0] >= ends(a)[1]:
        return a if ends(a)[0] >= ends(b)[1] else b
    scalar = nisa.scalar_alu(data1=raw(a), data2=raw(b), op=nl.maximum)
    return Number(scalar, *map(max, ends(a), ends(b)))


def either(condition, a, b):
    if not isinstance(condition, Number):
        return a if condition else b
    return Number(raw(b + condition * (a - b)), min(*ends(a), *ends(b)), max(*ends(a), *ends(b)))


def quotient(a, b):
    """By a positive `b`, rounded down. The device rounds towards zero."""
    scalar = nisa.scalar_alu(data1=raw(a), data2=raw(b), op=nl.divide)
    if ends(a)[0] < 0:
        scalar = scalar - (scalar * raw(b) > raw(a))
    corners = [x // y for x in ends(a) for y in ends(b)]
    return Number(scalar, min(corners), max(corners))


def remainder(a, b):
    return Number(raw(a - quotient(a, b) * b), 0, ends(b)[1] - 1)


def spread(dst, value):
    """Fills a column of int32 with a scalar."""
    if isinstance(value, Number):
        nisa.scalar_store(dst=dst[:1], value=value.scalar, engine=nisa.engine.vector)
        replicate(dst)
    else:
        nisa.memset(dst=dst, value=int(value))


def loop(first, last):
    """Decorates the body of a loop that the device runs. Python calls the body once."""
    low, high = ends(first)[0], ends(last)[1] - 1

    def run(body):
        if low <= high:
            nl.fori_loop(raw(first), raw(last), lambda i: body(Number(i, low, high)), unroll=False)

    return run


def wrap(number, bits):
    """`number` as a signed integer of this width holds it."""
    return (number + (1 << bits - 1)) % (1 << bits) - (1 << bits - 1)


def divide_among_cores(*counts):
    """Given the tiles along each axis, says for each whether the cores divide it. One is."""
    idle = [count % 2 / count for count in counts]
    return [nl.num_programs() == 2 and n == idle.index(min(idle)) for n in range(len(counts))]


def wait_for_both(memory):
    if nl.num_programs() == 2:
        lnc.core_barrier(data=memory, cores=(0, 1))


def new_output(like, name, keep_values):
    """A result. It starts as a copy if the kernel reads it, or may leave some of it unwritten."""
    size = math.prod(like.shape)
    if size == 0:
        return like
    output = nl.ndarray(like.shape, dtype=like.dtype, buffer=nl.shared_hbm, name=name)
    if keep_values:
        start, stop = (size * (nl.program_id() + n) // nl.num_programs() for n in (0, 1))
        if start < stop:
            dst, src = (memory.reshape((size,))[start:stop] for memory in (output, like))
            nisa.dma_copy(dst=dst, src=src)
        wait_for_both(output)
    return output


def own_copy(output, like):
    """Where the second core only repeats the first one's work, it does so on a copy of its own."""
    if nl.program_id() == 0 or math.prod(like.shape) == 0:
        return output
    spare = nl.ndarray(like.shape, dtype=like.dtype, buffer=nl.private_hbm)
    nisa.dma_copy(dst=spare, src=like)
    return spare


def each_tile(memory, body):
    """Calls `body(tile's shape, place)` in a loop over all of a memory. The cores take turns."""
    size = math.prod(memory.shape)
    width = max(n for n in range(1, 513) if size % n == 0)
    rows = range(128 * nl.program_id(), 128 * nl.program_id() + 128)

    @loop(0, -(-size // (256 * width)))
    def _(turn):
        body((size // width, width), ((Moved(rows, 256, turn), range(width)), (0, 1)))


def second_sum(output, name):
    """Zeros for the second core to add to, since no addition in memory is atomic."""
    if nl.num_programs() == 1 or math.prod(output.shape) == 0:
        return output
    zeros = nl.ndarray(output.shape, dtype=output.dtype, buffer=nl.shared_hbm, name=name)

    def clear(shape, place):
        tile = nl.ndarray((128, shape[1]), dtype=output.dtype, buffer=nl.sbuf)
        nisa.memset(dst=tile, value=0 if output.dtype == nl.int32 else -0.0)
        store(zeros.reshape(shape), tile, *place)

    each_tile(zeros, clear)
    wait_for_both(zeros)
    return zeros


def join_sums(output, second):
    def add(shape, place):
        a, b = (nl.ndarray((128, shape[1]), dtype=output.dtype, buffer=nl.sbuf) for _ in range(2))
        load(a, output.reshape(shape), *place)
        load(b, second.reshape(shape), *place)
        nisa.tensor_tensor(dst=a, data1=a, data2=b, op=nl.add)
        store(output.reshape(shape), a, *place)

    if second is not output:
        wait_for_both(output)
        wait_for_both(second)
        each_tile(output, add)


def needs(line, at, size):
    """The least and the greatest `line.by` for which `at` lies in [0, size), which may be None.

    Each is None if it always holds. The answer is None if no `line.by` will do.
    """
    low, high = ends(line.by)
    first, last = -(at // line.unit), high if size is None else (size - 1 - at) // line.unit
    step = factor(line.by) or 1
    first, last = -(-first // step) * step, last // step * step
    if max(first, low) > min(last, high):
        return None
    return (first if first > low else None, last if last + step <= high else None)


def runs(lines, length, least_step):
    """Cuts positions into evenly spaced runs, each of which is wholly inside a memory or outside.

    Each line comes with its dimension's size and stride. A run is [start, count, offset, step,
    what it needs of each line].
    """
    found = []
    for position in range(length):
        limits = [needs(line, line.fixed[position], size) for line, size, _ in lines]
        if None in limits:
            continue
        offset = sum(line.fixed[position] * stride for line, _, stride in lines)
        if found and found[-1][0] + found[-1][1] == position and found[-1][4] == limits:
            _, count, first, step, _ = run = found[-1]
            if count == 1 and offset - first >= least_step:
                run[3] = step = offset - first
            if offset == first + count * step:
                run[1] += 1
                continue
        found.append([position, 1, offset, 1, limits])
    return found


def inside(lines, limits):
    """The tests that are left for the device."""
    tests = []
    for (line, _, _), (first, last) in zip(lines, limits):
        tests += [] if first is None else [line.by >= first]
        tests += [] if last is None else [line.by <= last]
    return tests


def transfers(tile, memory, index, dims, tests, rows, least_step):
    """Lists a tile's parts, each with its place in a memory, and whether it is sure to be there.

    `index` has an entry for each dimension of the memory: a number, or a sequence that runs along
    the tile's dimension in `dims`. The `tests` are more such entries, which must be positive.
    `rows` adds an offset for each partition. What lies outside the memory is left out: by Python
    if it can tell, and else by an offset that makes the DMA skip it. Neither takes a branch.
    """
    lines, moves = {dim: [] for dim in (None, *dims, *range(len(tile.shape)))}, []
    for n, (at, dim) in enumerate(zip((*index, *tests), dims)):
        if dim is None:
            at = Moved([0], 1, at) if isinstance(at, Number) else Moved([at], 1, 0)
        elif not isinstance(at, Moved):
            at = Moved(at, 1, 0)
        elif not isinstance(at.by, Number):
            at = Moved([x + at.unit * at.by for x in at.fixed], 1, 0)
        if n >= len(index):
            lines[dim].append((Moved([x - 1 for x in at.fixed], at.unit, at.by), None, 0))
        else:
            stride = math.prod(memory.shape[n + 1 :])
            lines[dim].append((at, memory.shape[n], stride))
            moves += [(at.by, at.unit * stride)] if isinstance(at.by, Number) else []
    lanes = max([len(line.fixed) for line, _, _ in lines[0]], default=tile.shape[0])
    boxes = [([], run[2], inside(lines[None], run[4])) for run in runs(lines[None], 1, 0)]
    for dim, length in enumerate([lanes, *tile.shape[1 + (lanes > 128) :]]):
        found = runs(lines[dim], length, least_step)
        if dim == 0 and rows is not None:
            found = [[0, length, 0, 1, []]]
        pieces = [
            (spans, offset, more)
            for run, more in [(run, inside(lines[dim], run[4])) for run in found]
            for spans, offset in in_blocks(*run[:4], dim == 0 and lanes > 128)
        ]
        boxes = [
            (a + b, at + offset, held + more) for a, at, held in boxes for b, offset, more in pieces
        ]
    if not boxes or math.prod(memory.shape) == 0:
        return []
    # The device's offsets have 32 bits, so they count rows that are as long as they can be.
    width = math.gcd(math.prod(memory.shape), *(step for _, step in moves)) if rows is None else 1
    table = memory.reshape((math.prod(memory.shape) // width, width))
    assert table.shape[0] < 2**31 - 1, "this access needs offsets of more than 32 bits"
    origin, found = sum(by * (step // width) for by, step in moves), []
    for spans, offset, held in boxes:
        row = origin + offset // width
        for test in held:
            row = either(test, row, table.shape[0])
        place = window(
            table, [[step, count] for _, count, step in spans], row, offset % width, rows
        )
        found.append((tile[tuple(slice(start, start + n) for start, n, _ in spans)], place, held))
    return found


def in_blocks(start, count, offset, step, is_blocked):
    """Cuts a run into boxes. Each has an offset, and (start, count, step) for its dimensions.

    Rows beyond the 128 partitions take a second dimension, which counts blocks.
    """
    if not is_blocked:
        return [([(start, count, step)], offset)]
    found = []
    while count:
        block, lane = divmod(start, 128)
        lanes = min(128 - lane, count)
        blocks = count // 128 if lanes == 128 else 1
        found.append(([(lane, lanes, step), (block, blocks, 128 * step)], offset))
        taken = lanes * blocks
        start, count, offset = start + taken, count - taken, offset + taken * step
    return found


def window(table, pattern, row, column, rows):
    """A view of a table's elements. One that starts below its last row is skipped."""
    if not isinstance(row, Number):
        row, column = None, row * table.shape[1] + column
    if rows is None:
        scalar = None if row is None else row.scalar
        return table.ap(pattern=pattern, offset=column, scalar_offset=scalar, indirect_dim=0)
    if row is not None:
        moved = nl.ndarray(rows.shape, dtype=nl.int32, buffer=nl.sbuf)
        spread(moved, row)
        nisa.tensor_tensor(dst=moved, data1=moved, data2=rows, op=nl.add)
        rows = moved
    rows = rows.view(nl.uint32)
    return table.ap(pattern=pattern, offset=column, vector_offset=rows, indirect_dim=0)


def load(dst, src, index, dims, tests=(), rows=None):
    """Reads a tile. Without `rows`, it has zeros where nothing is read. See `transfers`."""
    found = transfers(dst, src, index, dims, tests, rows, least_step=0)
    sure = sum(math.prod(part.shape) for part, _, held in found if not held)
    if rows is None and sure < math.prod(dst.shape):
        nisa.memset(dst=dst, value=0)
    for part, place, held in found:
        mode = nisa.oob_mode.skip if held or rows is not None else nisa.oob_mode.error
        nisa.dma_copy(dst=part, src=place, oob_mode=mode)


def store(dst, src, index, dims, tests=(), rows=None):
    """Writes the part of a tile that lies inside the memory. See `transfers`."""
    for part, place, held in transfers(src, dst, index, dims, tests, rows, least_step=1):
        mode = nisa.oob_mode.skip if held or rows is not None else nisa.oob_mode.error
        nisa.dma_copy(dst=place, src=part, oob_mode=mode)


class Cache:
    """Keeps tiles in SBUF, by the steps of loops. The steps that find no room share a last slot."""

    def __init__(self, tiles, counts, room):
        self.tiles, self.counts, self.slots = tiles, counts, min(math.prod(counts), room)
        self.filled, *self.kept = [
            nl.ndarray(
                (shape[0], self.slots + 1, math.prod(shape[1:])), dtype=dtype, buffer=nl.sbuf
            )
            for shape, dtype in [((1, 1), nl.int32), *tiles]
        ]
        nisa.memset(dst=self.filled, value=0)

    def fetch(self, steps, make):
        """The steps are the same on both cores, so both take the same branch."""
        slot = 0
        for step, count in zip(steps, self.counts):
            slot = raw(step) + slot * min(count, self.slots)
            slot = nisa.scalar_alu(data1=slot, data2=self.slots, op=nl.minimum)

        def part(tile):
            pattern = [[math.prod(tile.shape[1:]), tile.shape[0]], [1, tile.shape[2]]]
            return tile.ap(pattern=pattern, scalar_offset=slot, indirect_dim=1)

        def fill():
            for kept, tile in zip(self.kept, make()):
                nisa.tensor_copy(dst=part(kept), src=tile)
            nisa.scalar_store(dst=flag, value=slot < self.slots, engine=nisa.engine.vector)
            nisa.tensor_copy(dst=part(self.filled), src=flag)

        flag = nl.ndarray((1, 1), dtype=nl.int32, buffer=nl.sbuf)
        nisa.tensor_copy(dst=flag, src=part(self.filled))
        nl.if_else(nisa.scalar_load(src=flag) == 0, fill)
        found = [nl.ndarray(shape, dtype=dtype, buffer=nl.sbuf) for shape, dtype in self.tiles]
        for kept, tile in zip(self.kept, found):
            nisa.tensor_copy(dst=tile, src=part(kept))
        return found


def replicate(tile):
    """Copies the first partition to all the others."""
    for start in range(0, tile.shape[0], 32):
        quarter = tile[start : min(start + 32, tile.shape[0])]
        nisa.nc_stream_shuffle(dst=quarter, src=tile[:1], shuffle_mask=[0] * 32)


def transpose(dst, src):
    """Through the Tensor engine, which takes floats alone but moves their bits unchanged."""
    if src.dtype == nl.int32:
        dst, src = dst.view(nl.float32), src.view(nl.float32)
    turned = nl.ndarray(dst.shape, dtype=src.dtype, buffer=nl.psum)
    nisa.nc_transpose(dst=turned, data=src, engine=nisa.engine.tensor)
    nisa.tensor_copy(dst=dst, src=turned, engine=nisa.engine.vector)


def keep_where(tile, pattern, channel_multiplier, offset, fill):
    """`tile` where a linear function of the position is at least 0, and `fill` elsewhere.

    If Python can tell that all of it is kept, nothing is issued.
    """
    line = offset if isinstance(offset, Moved) else Moved(offset, 1, 0)
    spans = [step * (count - 1) for step, count in [[channel_multiplier, tile.shape[0]], *pattern]]
    all_from = -((line.fixed + sum(min(span, 0) for span in spans)) // line.unit)
    some_from = -((line.fixed + sum(max(span, 0) for span in spans)) // line.unit)
    if ends(line.by)[0] >= all_from:
        return tile
    masked = nl.ndarray(tile.shape, dtype=tile.dtype, buffer=nl.sbuf)
    offset = least(most(line.by, some_from - 1), all_from) * line.unit + line.fixed
    if not isinstance(offset, Number):
        nisa.affine_select(
            dst=masked,
            pattern=pattern,
            channel_multiplier=channel_multiplier,
            on_true_tile=tile,
            on_false_value=fill,
            cmp_op=nl.greater_equal,
            offset=offset,
        )
        return masked
    whole = nl.ndarray((tile.shape[0], 1), dtype=nl.int32, buffer=nl.sbuf)
    edge = nl.ndarray((tile.shape[0], 1), dtype=nl.float32, buffer=nl.sbuf)
    kept = nl.ndarray(tile.shape, dtype=nl.int32, buffer=nl.sbuf)
    spread(whole, -offset)
    nisa.tensor_copy(dst=edge, src=whole)
    nisa.iota(dst=kept, pattern=pattern, channel_multiplier=channel_multiplier)
    nisa.tensor_scalar(dst=kept, data=kept, op0=nl.greater_equal, operand0=edge)
    nisa.memset(dst=masked, value=fill)
    nisa.tensor_copy_predicated(dst=masked, src=tile, predicate=kept.view(nl.uint32))
    return masked
