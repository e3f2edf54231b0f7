"""The library's choices of tile size, as data. Every other tile is left to the target."""

import functools
import math

import sympy

import lorawave as lw
from lorawave.kernels.heads import D
from lorawave.kernels.lora import P
from lorawave.kernels.quantize import C
from lorawave.kernels.scores import M

RANK_TILES = (16, 32, 64)  # A rank takes the first that holds it, or several steps of the last.
HEAD_TILES = (64, 128)  # The same for a head's size.

# A sum over tokens is split into slabs until it has about this many workgroups.
SLAB_WORKGROUPS = 128
SLAB_FEATURES = 64  # The features that one workgroup is assumed to cover.
SLAB_TOKENS = 256  # A slab is a multiple of this, and so of every target's tile.

# In deterministic mode, a table's gradient has a partial sum for this many queries. No target's
# tile of queries may be smaller, or two workgroups would share a sum.
SLAB_QUERIES = 16

# The quantisers.
GROUP_TILES = (16, 32, 64)  # A group takes the first that holds it, or several steps of the last.
SHARE_GROUPS = 8  # The most groups of a row that one workgroup walks.
ROW_PIECE = 128  # A row with one grid is cut into groups of at most this many columns.
HELD_RANK_BYTES = 512  # So much of a row of B stays in the workgroup.


@functools.cache
def for_rank(kernel: lw.Kernel, rank: int) -> lw.Kernel:
    return _with_tile(kernel, P, _holding(rank, RANK_TILES))


@functools.cache
def for_head(kernel: lw.Kernel, size: int) -> lw.Kernel:
    return _with_tile(kernel, D, _holding(size, HEAD_TILES))


@functools.cache
def for_group(kernel: lw.Kernel, size: int) -> lw.Kernel:
    return _with_tile(kernel, C, _holding(size, GROUP_TILES))


def _holding(size: int, tiles: tuple[int, ...]) -> int:
    return next((n for n in tiles if size <= n), tiles[-1])


@functools.cache
def _with_tile(kernel: lw.Kernel, axis: sympy.Symbol, tile: int) -> lw.Kernel:
    return kernel.tuned({axis: tile})


@functools.cache
def for_decoding(kernel: lw.Kernel) -> lw.Kernel:
    """A few rows need no more than one warp group's tile."""
    return kernel.tuned({M: 64}, target="sm_90a")


def slabs(tokens: int, features: int) -> tuple[int, int]:
    """How many slabs a sum over tokens has, at least one, and how many tokens are in each."""
    wanted = max(1, SLAB_WORKGROUPS * SLAB_FEATURES // max(features, SLAB_FEATURES))
    size = max(1, -(-tokens // (wanted * SLAB_TOKENS))) * SLAB_TOKENS
    return max(1, -(-tokens // size)), size


def groups_per_share(groups: int) -> int:
    return max(n for n in range(1, SHARE_GROUPS + 1) if groups % n == 0)


def row_piece(columns: int) -> int:
    piece = math.gcd(columns, ROW_PIECE)
    return piece if piece >= GROUP_TILES[-1] else columns
