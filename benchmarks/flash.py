"""FlashAttention 4's two functions, on [B, S, H, D] and on [tokens, H, D].

On a CPU plain torch takes their arguments, so that a dry run checks how they are called.
"""

import os
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from lorawave import reference

os.environ.setdefault("FLASH_ATTENTION_CUTE_DSL_CACHE_ENABLED", "1")  # Lets jobs compile it ahead.


def _run(name: str, *tensors: Tensor, **options: Any) -> Tensor:
    from flash_attn import cute

    found = getattr(cute, name)(*tensors, **options)
    return found[0] if isinstance(found, tuple) else found


def batched(q: Tensor, k: Tensor, v: Tensor, causal: bool, window: Any = None) -> Tensor:
    if q.is_cuda:
        return _run("flash_attn_func", q, k, v, causal=causal, window_size=window or (None, None))
    options = dict(causal=causal, window=window, query_offset=k.shape[1] - q.shape[1])
    return reference.attention(*(x.transpose(1, 2) for x in (q, k, v)), **options).transpose(1, 2)


def ragged(
    q: Tensor, k: Tensor, v: Tensor, edges: tuple[Tensor, Tensor], longest: int, causal: bool
) -> Tensor:
    """`edges` are where the queries' and the keys' sequences begin, and where the last one ends."""
    if q.is_cuda:
        options = dict(cu_seqlens_q=edges[0], cu_seqlens_k=edges[1], causal=causal)
        options |= dict(max_seqlen_q=longest, max_seqlen_k=longest)
        return _run("flash_attn_varlen_func", q, k, v, **options)
    spans = ([slice(*span) for span in pairwise(x.tolist())] for x in edges)
    parts = [batched(q[None, i], k[None, j], v[None, j], causal) for i, j in zip(*spans)]
    return torch.cat(parts, 1)[0]
