"""The fused projections in plain torch."""

from __future__ import annotations

from collections.abc import Sequence

from torch import Tensor
from torch.nn.functional import linear

from lorawave.ops.adapter import Lora
from lorawave.reference.lora import lora_linear


def _project(x: Tensor, weight: Tensor, bias: Tensor | None, lora: Lora | None) -> Tensor:
    if lora is None:
        return linear(x, weight, None if bias is None else bias.to(x.dtype))
    return lora_linear(
        x,
        weight,
        lora.a,
        lora.b,
        bias,
        scaling=lora.scaling,
        dropout_p=lora.dropout_p,
        seed=lora.seed,
    )


def fused_qkv_projection(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    num_heads: int,
    num_kv_heads: int,
    head_dim: int,
    *,
    lora: Sequence[Lora | None] | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    """The twin of `ops.fused_qkv_projection`."""
    widths = [num_heads * head_dim, num_kv_heads * head_dim, num_kv_heads * head_dim]
    biases = [None] * 3 if bias is None else bias.split(widths)
    q, k, v = (
        _project(x, *part).unflatten(2, (-1, head_dim)).transpose(1, 2).contiguous()
        for part in zip(weight.split(widths), biases, lora or [None] * 3)
    )
    return q, k, v


def fused_output_projection_residual(
    attn_out: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    residual: Tensor,
    *,
    lora: Lora | None = None,
) -> Tensor:
    """The twin of `ops.fused_output_projection_residual`."""
    merged = attn_out.transpose(1, 2).flatten(2) if attn_out.dim() == 4 else attn_out
    return _project(merged, weight, bias, lora) + residual
