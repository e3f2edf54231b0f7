"""The library's tuning. The compiler chooses tiles, but for the exceptions in `tuning.json`."""

import math
from pathlib import Path

import lorawave as lw
from lorawave.codegen.sizes import width_class

# A sum over tokens is split into slabs until it has about this many workgroups.
SLAB_WORKGROUPS = 128
SLAB_FEATURES = 64  # The features that one workgroup is assumed to cover,
THIN_RANK = 32  # up to this rank. Above it, a workgroup covers twice as many.
SLAB_TOKENS = 256  # A slab is a multiple of this, and so of every target's tile.
FEATURE_WAVES = 4
UNCUT_ELEMENTS = 320 << 10  # One workgroup reads so many in the time of the launches that it saves.

FEW_TOKENS = 64  # Up to here a GPU decodes a packed weight in the product. It is the least tile.
# A contraction is cut from so many features: of a thin product, and of one with a weight.
THIN_CUT, WIDE_CUT = 1024, 3072
SHORT_ROW = 2048  # One token's pass over a shorter row of a weight takes as long.
NORM_SLABS = 8  # The most that DoRA's norm has. Each of its workgroups adds them again.

# A CPU streams a weight, or a packed one, in tiles of so many tokens, and for up to so many.
STREAMED_TOKENS, STREAMED_STEP = {False: (3, 6), True: (4, 4)}, 16384
SHORT_TILE, SHORT_BYTES = (48, 384), 2048  # Tokens and outputs, and a step's part of a row.
TALL_TILE = 128, 768, 512  # Tokens, outputs and features.
NARROWEST_STRIPS, THREAD_WORKGROUPS = 96, 6
NARROW_ROW = 256  # The back end takes strips only of longer ones.

# Above this rank, and from so many tokens, a GPU rounds an adapter once and not in every tile.
ROUNDED_RANK, ROUNDED_TOKENS = 32, 400

ATOMIC_RANK = (
    32  # Beyond it, atomic adds to an MLP's gradients cost more than a pass over the tokens.
)

# In deterministic mode, a table's gradient has a partial sum for this many queries. No target's
# tile of queries may be smaller, or two workgroups would share a sum.
SLAB_QUERIES = 16

# With fewer workgroups than `SLAB_WORKGROUPS`, attention cuts a loop of this many keys into parts.
LONG_LOOP = 4096
PART_KEYS = 512  # A part of the keys is a multiple of this.
FEW_QUERIES, KEY_TILE = 64, 128  # What one workgroup is assumed to cover.
FIXED_ROWS = 192  # A tile's start and end, or a small launch, take as long as so many queries.
SPAN_KEYS = 1024  # Spans are sought in chunks of so many keys, and among many by their ranges.

# On Hopper, attention's backward pass takes five products if a query sees so many keys.
# They go by the head size, in multiples of 32.
ADDED_KEYS = {32: 512, 64: 1024, 96: 3072, 128: 1024}
BAND_ENTRIES = 512  # A learned table may have so many.
CACHED_ELEMENTS = 4 << 20  # Of q. Its gradient's float32 sums then stay in the L2 cache.

LONG_SEQUENCE = 64  # Heads are stored as rectangles if the length is a multiple of this.

# The most rows in one of the experts' blocks, on a GPU and elsewhere: a product's tallest tile.
BLOCK_ROWS = {True: 128, False: 256}
SINGLE_ROWS = 3  # With no more for each expert on average, a CPU multiplies them one by one,
ROW_STEP = 1024  # in steps of at most this many features.

# The quantisers.
SHARE_GROUPS = 8  # The most groups of a row that one workgroup walks.
ROW_PIECE = 128  # A row with one grid is cut into groups of at most this many columns.
SHORTEST_PIECE = 64  # Rather than into shorter groups, it is not cut.
HELD_RANK_BYTES = 512  # So much of a row of B stays in the workgroup.

# The loss. Its chunk of exponentials has about this many bytes, on a GPU and elsewhere.
CHUNK_BYTES = {True: 512 << 20, False: 128 << 20}
GROUP_TOKENS = {True: 128, False: 256}  # Tokens are skipped in groups of a product's tile.
LOSS_DEPTH = {True: 64, False: 256}  # Of a step of a backward product.
LOSS_FEATURES = 256  # The features that one workgroup is assumed to cover.
LOSS_WAVES = range(2, 9)  # With just one, a chunk that is not full would take as long.
FULL_ENOUGH = 0.95


def shipped(kernel: lw.Kernel) -> lw.Kernel:
    """Decorates a library kernel with its entries in `tuning.json`."""
    return kernel.tuned(Path(__file__).with_name("tuning.json"))


def slabs(tokens: int, features: int, rank: int) -> tuple[int, int]:
    """How many slabs a sum over tokens has, at least one, and how many tokens are in each."""
    covered = SLAB_FEATURES if rank <= THIN_RANK else 2 * SLAB_FEATURES
    wanted = max(1, SLAB_WORKGROUPS * covered // max(features, covered))
    size = max(1, -(-tokens // (wanted * SLAB_TOKENS))) * SLAB_TOKENS
    return max(1, -(-tokens // size)), size


def one_by_one(tokens: int, features: int, outputs: int, packed: bool, processors: int) -> bool:
    """Whether each token takes a pass over the weight. 0 processors are a CPU's.

    On a GPU that saves a launch, which is worth some more passes over a small weight.
    """
    if not processors:
        return tokens <= 8
    elements = tokens * max(features, SHORT_ROW) * outputs
    return tokens <= 1 + packed or (tokens <= 16 and elements <= processors << 16)


def strip_tiles(
    tokens: int, features: int, outputs: int, itemsize: int, packed: bool, threads: int
) -> tuple[int, int, int]:
    """A CPU's tiles along those three. Each workgroup copies its tokens, so wide ones do less."""
    rows, most = STREAMED_TOKENS[packed]
    if tokens <= most:
        columns, step = NARROWEST_STRIPS, STREAMED_STEP
    elif tokens <= SHORT_TILE[0]:
        (rows, columns), step = SHORT_TILE, SHORT_BYTES // itemsize
    else:
        rows, columns, step = TALL_TILE
    wanted = THREAD_WORKGROUPS * (threads - 1)
    while columns > NARROWEST_STRIPS and -(-tokens // rows) * -(-outputs // columns) < wanted:
        columns //= 2
    return rows, columns, width_class(-(-features // max(1, round(features / step))))


def slab_size(features: int, count: int) -> int:
    return max(1, -(-features // (count * SLAB_TOKENS))) * SLAB_TOKENS


def _cut(features: int, count: int) -> tuple[int, int]:
    size = slab_size(features, max(count, 1))
    return max(1, -(-features // size)), size


def _tiles(rows: int, columns: int, side: int) -> int:
    return max(1, -(-rows // side) * -(-columns // side))


def thin_slabs(tokens: int, features: int, rank: int, processors: int) -> tuple[int, int]:
    """As `slabs`, for a thin product's contraction. They fill one wave of workgroups."""
    count = processors // _tiles(tokens, rank, FEW_TOKENS)
    return _cut(features, count if features >= THIN_CUT else 1)


def wide_slabs(
    tokens: int, features: int, outputs: int, packed: bool, processors: int
) -> tuple[int, int]:
    """The same for a product with a weight. Decoding a packed one makes every step slow.

    Beyond `FEW_TOKENS` its tiles are larger than they would be uncut, so it needs four slabs.
    """
    few = tokens <= FEW_TOKENS
    count = processors // _tiles(tokens, outputs, FEW_TOKENS if few else 2 * FEW_TOKENS)
    pays = packed or (features >= WIDE_CUT and (few or count >= 4))
    return _cut(features, min(count, features // (2 * SLAB_TOKENS)) if pays else 1)


def norm_slabs(outputs: int, features: int) -> tuple[int, int]:
    tiles = _tiles(outputs, 1, FEW_TOKENS)
    wanted = 4 * SLAB_WORKGROUPS // tiles if tiles <= SLAB_WORKGROUPS else 1
    return _cut(features, min(wanted, features // SLAB_TOKENS, NORM_SLABS))


def in_one_launch(tokens: int, features: int, rank: int, drops: bool, processors: int) -> bool:
    """Whether dA and dB, of so many `features` together, are quicker without slabs.

    That saves launches, but may leave processors idle, as it does while dA's hash their masks.
    """
    fills = not drops and 3 * _tiles(features, rank, SLAB_FEATURES) >= processors
    return fills or tokens * (SLAB_FEATURES + rank) * (1 + drops) <= UNCUT_ELEMENTS


def key_parts(heads: int, queries: int, keys: int) -> int:
    """Into how many parts attention's forward pass cuts the keys. `heads` counts all batches."""
    if queries > FEW_QUERIES or keys < LONG_LOOP:
        return 1
    return max(1, min(SLAB_WORKGROUPS // max(heads, 1), keys // PART_KEYS))


def head_parts(
    tiles: int, group: int, queries: int, causal: bool, padded: bool, processors: int
) -> int:
    """Into how many its backward pass cuts a group of heads, for so many tiles of keys.

    Padding hides an unknown number of those, so the last wave is half empty on average.
    """

    def rows(count: int) -> float:
        waves = tiles * count / processors
        longest = -(-group // count) * queries + FIXED_ROWS
        taken = waves + 0.5 if padded and waves > 1 else math.ceil(waves)
        busy = longest * (max(waves / 2, 1) if causal else taken)
        return busy if count == 1 else 1.1 * busy + FIXED_ROWS * (1 + waves / 2)

    return min(range(1, group + 1), key=rows, default=1)


def added_keys(size: int, burdened: bool, cached: bool) -> float:
    """`ADDED_KEYS` for a call. Wide heads gain least, and groups or a learned table burden them."""
    least = ADDED_KEYS.get(size, math.inf)
    return least * (1 + burdened) if size > 64 else least / (1 + cached)


def keeps_both_sums(key_size: int, value_size: int, queries: int, idle: bool) -> bool:
    """Whether a GPU finds `dk` beside `dv`, in a loop over so many queries.

    Waves can share a power of two's columns, but then repeat the scores. That pays in short loops,
    and where the usual tiles would leave half of the processors `idle`.
    """
    pays = idle or queries <= 3 * FIXED_ROWS
    return key_size + value_size <= 256 or (pays and max(key_size, value_size).bit_count() == 1)


def shares_a_launch(size: int, tiles: int, processors: int) -> bool:
    """Otherwise, whether the workgroups of both fill Hopper's last waves together.

    That costs `dv` some stages, and above 192 it gets the short steps for which `dk` has room.
    """
    return size <= 256 and tiles <= (6 if size <= 192 else 3) * processors


def feature_slabs(tokens: int, features: int) -> tuple[int, int]:
    """As `slabs`, for a sum over features. Several waves of workgroups leave less of one idle."""
    return slabs(features, -(-tokens // FEATURE_WAVES), 0)


def groups_per_share(groups: int) -> int:
    return max(n for n in range(1, SHARE_GROUPS + 1) if groups % n == 0)


def row_piece(columns: int) -> int:
    piece = math.gcd(columns, ROW_PIECE)
    return piece if piece >= SHORTEST_PIECE else columns


def loss_groups(tokens: int, row_bytes: int, summed_bytes: int, on_gpu: bool) -> tuple[int, int]:
    """The groups in one of the loss's equal chunks, and the tokens in a group.

    Each chunk passes over `summed_bytes` of the head's gradient, so it may be as large as those.
    """
    rows = min(GROUP_TOKENS[on_gpu], max(1, -(-tokens // 64)) * 64)
    groups = max(1, -(-tokens // rows))
    most = max(1, max(CHUNK_BYTES[on_gpu], summed_bytes) // (rows * row_bytes))
    return -(-groups // -(-groups // most)), rows


def loss_slabs(groups: int, blocks: int, features: int, processors: int) -> int:
    """The fewest slabs, over all groups together, whose workgroups nearly fill their waves."""
    across = max(1, -(-features // LOSS_FEATURES))

    def filled(slabs: int) -> float:
        waves = -(-slabs * across // processors)
        return min(slabs // groups * groups * across / (waves * processors), FULL_ENOUGH)

    counts = (waves * processors // across for waves in LOSS_WAVES)
    return max((min(max(n, groups), groups * blocks) for n in counts), key=filled)
