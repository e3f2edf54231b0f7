"""The operators under torch.func and forward-mode differentiation: right, or refused."""

import pytest
import torch
from operator_cases import heads, layer
from tensors import assert_equal
from torch.autograd import forward_ad

import lorawave as lw
from lorawave import ops, reference
from lorawave.dsl.errors import DerivativeError


def lora(library, x, rest):
    return library.lora_linear(x, *rest, dropout_p=0.2, seed=1)


def attention(library, x, rest):
    return library.attention(x, *rest, causal=True, key_mask=torch.arange(5)[None] != 3)


def qkv(library, x, rest):
    adapters = None, ops.Lora(rest[1], rest[2][:4]), None
    return library.fused_qkv_projection(x, rest[0], None, 1, 1, 4, lora=adapters)[1]


def output(library, x, rest):
    return library.fused_output_projection_residual(x, rest[0][:8], None, 2 * x)


def quantizer(library, x, rest):
    adapter = rest[1], rest[2][:5]
    return library.symmetric_quantize_lora(
        x[0], (5, 8), *adapter, torch.ones(5, 1), -8, 7, 16, 1e-9
    )


@pytest.fixture(params=[lora, attention, qkv, output, quantizer])
def problem(request):
    x, *rest = (
        heads(1, 2, 5, 5, 8) if request.param is attention else layer((1, 5), 8, 12, 2)
    ).values()
    with lw.emulate("interpreter"):
        yield x, *(lambda x, y=y: request.param(y, x, rest).sin().sum() for y in (ops, reference))


@pytest.mark.filterwarnings("ignore:There is a performance drop")
def test_reverse_mode_transforms(problem):
    x, ours, plain = problem
    transforms = (
        lambda f: torch.func.grad(f)(x),
        lambda f: torch.func.jacrev(f)(x),
        lambda f: torch.vmap(f)(torch.stack([x, -x])),
        lambda f: torch.vmap(torch.func.grad(f))(torch.stack([x, -x])),
    )
    for transform in transforms:
        assert_equal(transform(ours), transform(plain), rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad])
def test_forward_mode_is_refused(problem, mode):
    x, ours, _ = problem
    refused = pytest.raises(DerivativeError, match="no forward-mode derivative")
    with mode():
        ours(x)
        with refused:
            torch.func.jvp(ours, (x,), (x,))
        with forward_ad.dual_level(), refused:
            ours(forward_ad.make_dual(x, x))
        with refused:
            torch.func.jvp(torch.func.grad(ours), (x,), (x,))


@pytest.mark.parametrize("problem", [lora], indirect=True)
def test_forward_mode_is_refused_under_torch_compile(problem):
    x, ours, _ = problem
    with pytest.raises(Exception, match="no forward-mode derivative"):
        torch.compile(lambda x: torch.func.jvp(ours, (x,), (x,)), backend="aot_eager")(x)


def test_a_second_derivative_is_refused(problem):
    x, ours, _ = problem
    refused = pytest.raises(DerivativeError, match="no second derivative")
    with refused:
        torch.func.grad(lambda x: torch.func.grad(ours)(x).sum())(x)
    (grad,) = torch.autograd.grad(ours(x.requires_grad_()), x, create_graph=True)
    with refused:
        grad.sum().backward()
