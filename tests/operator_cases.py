"""Inputs for the operators' tests, and the assertion that applies the tolerance rule."""

import pytest
import torch
from conftest import places
from torch.utils._python_dispatch import TorchDispatchMode

import lorawave as lw
from lorawave import check

F32, F16, BF16 = torch.float32, torch.float16, torch.bfloat16

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


def full(*values):
    return pytest.param(*values, marks=pytest.mark.full)


# On the interpreter a variant costs no compile, so broad tests run elsewhere only in the full set.
broadly = pytest.mark.parametrize(
    "place", ["interpreter", *(full(x) for x in places() if x != "interpreter")], indirect=True
)
interpreted = pytest.mark.parametrize("place", ["interpreter"], indirect=True)


def assert_matches(call, inputs, place, frozen=(), deterministic=False):
    """`call(library, **inputs)` meets the tolerance rule in its outputs and all its gradients."""
    rows = check.run(check.Case("", lambda: inputs, call, frozen, deterministic), place.device)
    failed = [row for row in rows if not row.passed]
    assert not failed, failed


def heads(batch, count, queries, keys, size, dtype=F32, kv_heads=None, value_size=None):
    return {
        "q": torch.randn(batch, count, queries, size).to(dtype),
        "k": torch.randn(batch, kv_heads or count, keys, size).to(dtype),
        "v": torch.randn(batch, kv_heads or count, keys, value_size or size).to(dtype),
    }


def layer(tokens, features, outputs, rank, dtype=F32, adapters=F32):
    tokens = (tokens,) if isinstance(tokens, int) else tokens
    return {
        "x": torch.randn(*tokens, features).to(dtype),
        "weight": (torch.randn(outputs, features) / max(features, 1) ** 0.5).to(dtype),
        "lora_a": (torch.randn(rank, features) / max(features, 1) ** 0.5).to(adapters),
        "lora_b": (torch.randn(outputs, rank) / max(rank, 1) ** 0.5).to(adapters),
    }


def leaves(inputs, device):
    return {name: x.to(device).requires_grad_(x.is_floating_point()) for name, x in inputs.items()}


def gradients(output, inputs):
    """The gradients of a fixed, uneven loss."""
    weights = torch.arange(output.numel(), device=output.device).cos().view(output.shape)
    return torch.autograd.grad(output, list(inputs.values()), weights.to(output.dtype))


def opchecked(function):
    """Runs torch's checks on each call of our operators that `function` makes, and counts them."""
    seen = []

    class Calls(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            if op.namespace == "lorawave":
                seen.append((op, args))
            return op(*args, **kwargs or {})

    with Calls():
        function()
    for op, (tensors, *rest) in seen:
        trained = "backward" not in op.name()
        tensors = [x.detach().requires_grad_(trained and x.requires_grad) for x in tensors]
        torch.library.opcheck(op, (tensors, *rest))
    return len(seen)


def soft_cap(score, batch, head, query, key):
    return 5 * lw.tanh(score / 5)
