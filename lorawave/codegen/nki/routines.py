# mypy: ignore-errors
"""NKI source. Each function is copied into the emitted modules that call it, and never imported."""

import nki.isa as nisa
import nki.language as nl


def wrap(number, bits):
    """`number` as a signed integer of this width holds it."""
    return (number + (1 << bits - 1)) % (1 << bits) - (1 << bits - 1)


def elements(shape):
    count = 1
    for size in shape:
        count *= size
    return count


def new_output(like, keep_values):
    """A result. It starts as a copy if the kernel reads it, or may leave some of it unwritten."""
    if elements(like.shape) == 0:
        return like
    output = nl.ndarray(like.shape, dtype=like.dtype, buffer=nl.shared_hbm)
    if keep_values:
        nisa.dma_copy(dst=output, src=like)
    return output


def runs(offsets, least_step):
    """Cuts offsets into evenly spaced runs, each [start, count, offset, step]. None is a gap."""
    found = []
    for position, offset in enumerate(offsets):
        if offset is None:
            continue
        if found and found[-1][0] + found[-1][1] == position:
            _, count, first, step = run = found[-1]
            if count == 1 and offset - first >= least_step:
                run[3] = step = offset - first
            if offset == first + count * step:
                run[1] += 1
                continue
        found.append([position, 1, offset, 1])
    return found


def transfers(tile, memory, index, dims, least_step):
    """Pairs the parts of a tile with the parts of a memory that they stand for.

    `index` has an entry for each dimension of the memory: an integer, or a sequence that runs
    along the tile's dimension in `dims`. Whatever lies outside the memory is left out, so a ragged
    tile gives one smaller pair.
    """
    rows = max([len(at) for at, dim in zip(index, dims) if dim == 0], default=1)
    if rows > 128:  # The tile's second dimension counts blocks of 128 rows.
        pairs = []
        for block in range(rows // 128):
            part = slice(128 * block, 128 * (block + 1))
            places = [at[part] if dim == 0 else at for at, dim in zip(index, dims)]
            pairs += transfers(tile[:, block], memory, places, dims, least_step)
        return pairs
    base, offsets = 0, [[0] * size for size in tile.shape]
    for n, (at, dim) in enumerate(zip(index, dims)):
        size, stride = memory.shape[n], elements(memory.shape[n + 1 :])
        if dim is not None:
            offsets[dim] = [
                offset + i * stride if offset is not None and 0 <= i < size else None
                for offset, i in zip(offsets[dim], at)
            ]
        elif 0 <= at < size:
            base += at * stride
        else:
            return []
    boxes = [[]]
    for along in offsets:
        pieces = runs(along, least_step)
        boxes = [[*box, run] for box in boxes for run in pieces]
    return [
        (
            tile[tuple(slice(start, start + count) for start, count, _, _ in box)],
            memory.ap(
                pattern=[[step, count] for _, count, _, step in box],
                offset=base + sum(offset for _, _, offset, _ in box),
            ),
        )
        for box in boxes
    ]


def load(dst, src, index, dims):
    """Reads a tile, with zeros where it reaches outside the memory. See `transfers`."""
    pairs = transfers(dst, src, index, dims, least_step=0)
    if sum(elements(part.shape) for part, _ in pairs) < elements(dst.shape):
        nisa.memset(dst=dst, value=0)
    for part, place in pairs:
        nisa.dma_copy(dst=part, src=place)


def store(dst, src, index, dims):
    """Writes the part of a tile that lies inside the memory. See `transfers`."""
    for part, place in transfers(src, dst, index, dims, least_step=1):
        nisa.dma_copy(dst=place, src=part)


def rows_of(memory, rows, width, word, words):
    """One row of `width` numbers for each partition. Of each number's words, it takes one."""
    table = memory.reshape((elements(memory.shape) // (width * words), width * words))
    assert table.shape[0] < 2**31, "computed indices have 32 bits"
    pattern = [[width * words, rows.shape[0]], [words, width]]
    return table.ap(pattern=pattern, offset=word, vector_offset=rows, indirect_dim=0)


def gather(dst, src, rows, word=0, words=1):
    """Each partition reads the row that `rows` names, unless there is no such row."""
    if elements(src.shape) > 0:
        place = rows_of(src, rows, dst.shape[1], word, words)
        nisa.dma_copy(dst=dst, src=place, oob_mode=nisa.oob_mode.skip)


def scatter(dst, src, rows, word=0, words=1):
    """Each partition writes the row that `rows` names, unless there is no such row."""
    if elements(dst.shape) > 0:
        place = rows_of(dst, rows, src.shape[1], word, words)
        nisa.dma_copy(dst=place, src=src, oob_mode=nisa.oob_mode.skip)


def replicate(tile):
    """Copies the first partition to all the others."""
    for start in range(0, tile.shape[0], 32):
        nisa.nc_stream_shuffle(dst=tile[start : start + 32], src=tile[:1], shuffle_mask=[0] * 32)


def transpose(dst, src):
    """Through the Tensor engine, which takes floats alone but moves their bits unchanged."""
    if src.dtype == nl.int32:
        dst, src = dst.view(nl.float32), src.view(nl.float32)
    turned = nl.ndarray(dst.shape, dtype=src.dtype, buffer=nl.psum)
    nisa.nc_transpose(dst=turned, data=src, engine=nisa.engine.tensor)
    nisa.tensor_copy(dst=dst, src=turned, engine=nisa.engine.vector)


def keep_where(tile, pattern, channel_multiplier, offset, fill):
    """`tile` where a linear function of the position is at least 0, and `fill` elsewhere.

    Most tiles lie on one side of a mask's edge. For those that it keeps, nothing is issued.
    """
    spans = [step * (count - 1) for step, count in [[channel_multiplier, tile.shape[0]], *pattern]]
    if offset + sum(min(span, 0) for span in spans) >= 0:
        return tile
    masked = nl.ndarray(tile.shape, dtype=tile.dtype, buffer=nl.sbuf)
    if offset + sum(max(span, 0) for span in spans) < 0:
        nisa.memset(dst=masked, value=fill)
    else:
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
