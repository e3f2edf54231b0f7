"""The fused QKV and output projections, against their twins."""

import pytest
import torch
from operator_cases import (
    BF16,
    F16,
    F32,
    assert_matches,
    broadly,
    full,
    gradients,
    interpreted,
    layer,
    leaves,
    opchecked,
)
from tensors import assert_equal
from torch._dynamo.testing import CompileCounterWithBackend

import lorawave as lw
from lorawave import ops, reference


def adapters(features, outputs, ranks):
    found = {}
    for n, (width, rank) in enumerate(zip(outputs, ranks)):
        if rank is not None:
            made = layer(1, features, width, rank)
            found |= {f"a{n}": made["lora_a"], f"b{n}": made["lora_b"]}
    return found


def lora(inputs, n, p):
    if f"a{n}" not in inputs:
        return None
    return ops.Lora(inputs[f"a{n}"], inputs[f"b{n}"], 0.5 + n, p, 7 + n)


def qkv(tokens=(2, 19), width=24, sizes=(4, 2, 8), ranks=(), ps=(0, 0, 0), dtype=F32, bias=True):
    """A call and its inputs. The call gives all the heads as one tensor."""
    widths = [count * sizes[2] for count in (sizes[0], sizes[1], sizes[1])]
    made = layer(tokens, width, sum(widths), 0, dtype)
    inputs = {"x": made["x"], "weight": made["weight"]} | adapters(width, widths, ranks)

    def call(library, x, weight, bias=None, **rest):
        three = [lora(rest, n, p) for n, p in enumerate(ps)] if ranks else None
        parts = library.fused_qkv_projection(x, weight, bias, *sizes, lora=three)
        assert all(part.is_contiguous() for part in parts)
        return torch.cat(parts, 1)

    return call, inputs | ({"bias": torch.randn(sum(widths))} if bias else {})


def output(shape=(2, 3, 19, 8), width=20, rank=None, p=0.0, dtype=F32, bias=True):
    features = shape[-1] * (shape[1] if len(shape) == 4 else 1)
    inputs = {
        "x": torch.randn(shape).to(dtype),
        "weight": layer(1, features, width, 0, dtype)["weight"],
        "residual": torch.randn(shape[0], shape[-2], width).to(dtype),
    } | adapters(features, [width], [rank])

    def call(library, x, weight, residual, bias=None, **rest):
        return library.fused_output_projection_residual(
            x, weight, bias, residual, lora=lora(rest, 0, p)
        )

    return call, inputs | ({"bias": torch.randn(width)} if bias else {})


def adapted_qkv(**options):
    return qkv(ranks=(4, 9, 2), ps=(0.1, 0, 0.5), **options)


def adapted_output(tokens=(2, 19), **options):
    return output((tokens[0], 3, tokens[1], 8), rank=4, p=0.2, **options)


both = pytest.mark.parametrize("make", [adapted_qkv, adapted_output])


@pytest.mark.full
def test_qkv_over_many_tiles(place):
    options = {"ranks": (16, 8, 4), "ps": (0.1, 0.2, 0.3), "dtype": BF16}
    assert_matches(*qkv((2, 150), 136, (3, 1, 64), **options), place)


@pytest.mark.full
def test_output_over_many_tiles(place):
    assert_matches(*output((2, 2, 150, 128), 264, 16, 0.1, BF16), place)


@broadly
@pytest.mark.parametrize(
    "options",
    [
        {"bias": False},
        {"sizes": (3, 3, 5), "width": 7, "dtype": F16},
        {"sizes": (5, 2, 24), "tokens": (1, 33), "dtype": BF16},
        {"sizes": (1, 1, 1), "tokens": (5, 1), "ranks": (1, 1, 1)},
        {"sizes": (1, 1, 136), "tokens": (3, 5), "ranks": (3, 17, 8), "dtype": BF16},
        {"ranks": (4, 9, 2), "ps": (0.1, 0.3, 0.5)},
        {"ranks": (4, None, 70), "ps": (0, 0, 0.5), "dtype": F16},
        {"ranks": (None, 4, None), "ps": (0, 1, 0)},
        {"ranks": (0, 2, 0), "ps": (0.5, 0.5, 0.5), "tokens": (7, 1)},
        {"ranks": (0, None, None)},
        {"ranks": (None, None, None)},
        {"ranks": (None, 2, None), "tokens": (3, 90), "sizes": (1, 1, 4), "width": 4},
        {"ranks": (2, 2, 2), "ps": (0.5, 0, 0), "tokens": (0, 4)},
        {"ranks": (2, 2, 2), "tokens": (2, 0)},
        {"ranks": (2, 2, 2), "width": 0},
    ],
    ids=str,
)
def test_qkv(place, options):
    assert_matches(*qkv(**options), place)


@broadly
@pytest.mark.parametrize(
    "options",
    [
        {"bias": False},
        {"shape": (2, 19, 24), "dtype": F16},
        {"shape": (2, 19, 24), "rank": 3, "p": 0.3},
        {"shape": (2, 3, 19, 5), "rank": 17, "p": 0.3, "dtype": BF16},
        {"shape": (5, 2, 1, 136), "rank": 70, "p": 0.3},
        {"shape": (3, 2, 100, 4), "rank": 2, "p": 0.3, "width": 1},
        {"rank": 0},
        {"shape": (0, 2, 3, 4), "rank": 2},
        {"shape": (2, 2, 0, 4), "rank": 2},
        {"shape": (2, 3, 0), "rank": 2},
    ],
    ids=str,
)
def test_output(place, options):
    assert_matches(*output(**options), place)


@interpreted
@pytest.mark.parametrize("make", [adapted_qkv, adapted_output])
def test_each_tensor_can_train_alone(place, make):
    call, inputs = make(tokens=(2, 3))
    for name in inputs:
        assert_matches(call, inputs, place, frozen=tuple(set(inputs) - {name}))


@broadly
@both
@pytest.mark.parametrize("dims", [(-1, -2), (0, 1), (1, 2)])
def test_any_strides(place, make, dims):
    def turned(x):
        return x.transpose(*dims).contiguous().transpose(*dims) if x.dim() > max(1, *dims) else x

    def strided(library, **inputs):
        return turned(call(library, **{name: turned(x) for name, x in inputs.items()}))

    call, inputs = make(tokens=(2, 5))
    assert_matches(strided, inputs, place)


@broadly
def test_gradients_that_lie_token_by_token_or_are_missing(place):
    def call(library, x, weight, bias, **rest):
        q, _, v = library.fused_qkv_projection(
            x, weight, bias, 4, 2, 8, lora=[lora(rest, n, 0.2) for n in range(3)]
        )
        return q.transpose(1, 2).flatten(2) * v.sum()

    def by_token(library, x, weight, bias, **rest):
        parts = library.fused_qkv_projection(
            x, weight, bias, 4, 2, 8, lora=[lora(rest, n, 0.2) for n in range(3)]
        )
        return torch.cat([part.transpose(1, 2) for part in parts], 2)

    for each in (call, by_token):
        assert_matches(each, adapted_qkv()[1], place)


@interpreted
def test_each_adapter_draws_its_own_mask(place):
    eye, x = torch.eye(16), torch.ones(2, 9, 16)
    three = [ops.Lora(eye, eye, dropout_p=0.5)] * 3
    found = []
    for library in (ops, reference):
        torch.manual_seed(1)
        found.append(
            library.fused_qkv_projection(x, torch.zeros(48, 16), None, 1, 1, 16, lora=three)
        )
    q, k, v = found[0]
    assert not (torch.equal(q, k) or torch.equal(k, v) or torch.equal(q, v))
    assert_equal(*found)


@pytest.mark.parametrize(("ranks", "count"), [((4, 4, 4), 2), ((4, 9, 4), 3), (None, 2)])
def test_the_forward_is_a_down_projection_for_each_rank_and_one_product(ranks, count):
    call, inputs = qkv((2, 3), ranks=ranks, ps=(0.1, 0, 0.5)) if ranks else adapted_output((2, 3))
    with lw.emulate("interpreter") as launched:
        call(ops, **inputs)
    assert len(launched) == count


@interpreted
@both
def test_autocast(place, make):
    call, inputs = make(tokens=(2, 3))
    inputs = leaves(inputs, "cpu")
    with torch.autocast("cpu", BF16):
        found = call(ops, **inputs)
    expected = call(ops, **inputs | {name: inputs[name].to(BF16) for name in ("x", "weight")})
    assert found.dtype == (F32 if "residual" in inputs else BF16)
    assert_equal([found, *gradients(found, inputs)], [expected, *gradients(expected, inputs)])


@broadly
@pytest.mark.parametrize("make", [adapted_qkv, adapted_output, full(qkv), full(output)])
def test_opcheck(place, make):
    call, inputs = make() if make in (qkv, output) else make(tokens=(2, 3))
    inputs = leaves(inputs, place.device)
    assert opchecked(lambda: gradients(call(ops, **inputs), inputs)) == 2


@broadly
@both
@pytest.mark.parametrize("backend", ["aot_eager", full("inductor")])
def test_one_graph_serves_every_length(place, make, backend):
    torch._dynamo.reset()
    counter, call = CompileCounterWithBackend(backend), make()[0]
    compiled = torch.compile(call, fullgraph=True, dynamic=True, backend=counter)
    counts = []  # The first call may trace twice, to make constants of floats.
    for length in (5, 11):
        inputs = leaves(make(tokens=(2, length))[1], place.device)
        found, expected = compiled(ops, **inputs), call(ops, **inputs)
        assert_equal([found, *gradients(found, inputs)], [expected, *gradients(expected, inputs)])
        counts.append(counter.frame_count)
    assert counts[0] == counts[1]


X, WEIGHT, ADAPTER = torch.ones(2, 3, 8), torch.ones(16, 8), (torch.ones(2, 8), torch.ones(8, 2))


@pytest.mark.parametrize(
    ("arguments", "three", "message"),
    [
        ((X[0], WEIGHT, None, 2, 1, 4), None, r"must be \[B, S, E\]"),
        ((X, WEIGHT, None, 2, 2, 4), None, r"2 num_kv_heads\) head_dim=24, E=8"),
        ((X, WEIGHT, None, 4, 0, 4), None, "'num_kv_heads' must be positive"),
        ((X, WEIGHT, None, 2, 1, 4.0), None, "'head_dim' must be an integer"),
        ((X, WEIGHT.half(), None, 2, 1, 4), None, "'weight' has dtype"),
        ((X, WEIGHT, torch.ones(8), 2, 1, 4), None, r"'bias' has shape \[8\]"),
        ((X, WEIGHT, None, 2, 1, 4), ops.Lora(*ADAPTER), "each of q, k and v"),
        ((X, WEIGHT, None, 2, 1, 4), [ADAPTER, None, None], "must be an ops.Lora"),
        ((X, WEIGHT, None, 2, 1, 4), [ops.Lora(*ADAPTER)] * 3, r"'lora\[1\].b' .* \[N=4, r=2\]"),
        ((X, WEIGHT, None, 2, 1, 4), [ops.Lora(*ADAPTER, 1, 2), None, None], "between 0 and 1"),
    ],
)
def test_qkv_errors(arguments, three, message):
    with pytest.raises(lw.KernelError, match=message):
        ops.fused_qkv_projection(*arguments, lora=three)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((X[0], WEIGHT[:8], None, X), r"\[B, S, H \* D\] or \[B, H, S, D\]"),
        ((X[:, None].expand(2, 2, 3, 8), WEIGHT[:8], None, X), r"H \* D=16"),
        ((X, WEIGHT, None, X), r"'residual' .* \[B=2, S=3, E=16\]"),
        ((X, WEIGHT[:8], None, None), "'residual' must be a torch.Tensor"),
        ((X, WEIGHT[:8], torch.ones(3), X), "'bias' has shape"),
    ],
)
def test_output_errors(arguments, message):
    with pytest.raises(lw.KernelError, match=message):
        ops.fused_output_projection_residual(*arguments)
