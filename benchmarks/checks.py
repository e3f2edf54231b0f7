"""Results and gradients beside float32 references, as (found, expected) by name."""

import math
from collections.abc import Callable, Mapping

import torch
from torch import Tensor

from lorawave import ops, reference

Pairs = dict[str, tuple[Tensor, Tensor]]


def t5_by_distance(table: Tensor, length: int) -> Tensor:
    """[H, length]: a causal T5 table of 32 buckets, with an entry for each distance."""
    distance = torch.arange(length)
    far = 16 + (torch.log(distance.clamp(min=1) / 16) / math.log(128 / 16) * 16).long()
    return table.T[:, torch.where(distance < 16, distance, far.clamp(max=31)).to(table.device)]


def t5_dense(table: Tensor, length: int) -> Tensor:
    """[1, H, length, length], holding the mask. Unlike a gather, it is quick to differentiate."""
    padded = torch.nn.functional.pad(
        t5_by_distance(table, length), (length - 1, 0), value=-math.inf
    )
    return padded.unfold(1, length, 1).flip(-1)[None].contiguous()


def _results(function: Callable[..., Tensor], leaves: Mapping[str, Tensor], grad: Tensor) -> dict:
    out = function(*leaves.values())
    gradients = torch.autograd.grad(out, list(leaves.values()), grad.to(out.dtype))
    return {"out": out.detach()} | {f"d{name}": x for name, x in zip(leaves, gradients)}


def _widened(x: Tensor) -> Tensor:
    return x.detach().float().requires_grad_()


def attention(q: Tensor, k: Tensor, v: Tensor, bias: Tensor, dropout: float = 0.0) -> Pairs:
    """Causal. `bias` is a T5 table, or dense with the mask. The last head is compared."""
    length, is_table = q.shape[2], bias.dim() == 2
    seed, grad = torch.tensor(1, device=q.device), torch.randn_like(q)

    def ours(q: Tensor, k: Tensor, v: Tensor, bias: Tensor) -> Tensor:
        given = ops.T5Bias(bias) if is_table else bias
        return ops.attention(q, k, v, given, causal=True, dropout_p=dropout, seed=seed)

    def exact(one_q: Tensor, k: Tensor, v: Tensor, bias: Tensor) -> Tensor:
        dense = t5_dense(bias, length) if is_table else bias
        weights = (one_q @ k.mT * q.shape[3] ** -0.5 + dense).softmax(-1)
        if dropout:
            kept = ops.dropout_mask((*q.shape[:3], length), dropout, seed)[:, -1:]
            weights = weights * kept / (1 - dropout)
        return weights @ v

    leaves = {"q": q, "k": k, "v": v, "bias": bias}
    found = _results(ours, leaves, grad)
    last = {name: _widened(x[:, -1:]) for name, x in leaves.items()}
    return {
        name: (found[name][:, -1:], x) for name, x in _results(exact, last, grad[:, -1:]).items()
    }


def lora(x: Tensor, weight: Tensor, a: Tensor, b: Tensor, dropout: float) -> Pairs:
    def through(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
        return lambda x, a, b: function(x, weight.to(x.dtype), a, b, dropout_p=dropout, seed=1)

    leaves, grad = {"x": x, "a": a, "b": b}, x.new_empty(len(x), len(weight)).normal_()
    found = _results(through(ops.lora_linear), leaves, grad)
    wide = {name: _widened(leaf) for name, leaf in leaves.items()}
    expected = _results(through(reference.lora_linear), wide, grad)
    return {name: (found[name], expected[name]) for name in found}


def loss(x: Tensor, weight: Tensor, target: Tensor) -> Pairs:
    """Of every 16th token."""

    def through(function: Callable[..., Tensor], target: Tensor) -> Callable[..., Tensor]:
        return lambda x: function(x, weight.to(x.dtype), target, reduction="none")

    grad = torch.randn(len(x), device=x.device)
    found = _results(through(ops.linear_cross_entropy, target), {"x": x}, grad)
    exact = through(reference.linear_cross_entropy, target[::16])
    expected = _results(exact, {"x": _widened(x[::16])}, grad[::16])
    return {name: (found[name][::16], expected[name]) for name in found}
