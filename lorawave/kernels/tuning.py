"""The library's choices of tile size, as data. Every other tile is left to the target."""

import functools

import lorawave as lw
from lorawave.kernels.lora import P

RANK_TILES = (16, 32, 64)  # A rank takes the first that holds it, or several steps of the last.

# A sum over tokens is split into slabs until it has about this many workgroups.
SLAB_WORKGROUPS = 256
SLAB_FEATURES = 128  # The features that one workgroup is assumed to cover.
SLAB_TOKENS = 256  # A slab is a multiple of this, and so of every target's tile.

# In deterministic mode, a table's gradient has a partial sum for this many queries. No target's
# tile of queries may be smaller, or two workgroups would share a sum.
SLAB_QUERIES = 16


@functools.cache
def for_rank(kernel: lw.Kernel, rank: int) -> lw.Kernel:
    return _with_rank_tile(kernel, next((n for n in RANK_TILES if rank <= n), RANK_TILES[-1]))


@functools.cache
def _with_rank_tile(kernel: lw.Kernel, tile: int) -> lw.Kernel:
    return kernel.tuned({P: tile})


def slabs(tokens: int, features: int) -> tuple[int, int]:
    """How many slabs a sum over tokens has, at least one, and how many tokens are in each."""
    wanted = max(1, SLAB_WORKGROUPS * SLAB_FEATURES // max(features, SLAB_FEATURES))
    size = max(1, -(-tokens // (wanted * SLAB_TOKENS))) * SLAB_TOKENS
    return max(1, -(-tokens // size)), size
