"""`linear_cross_entropy`, forward and backward, under the tolerance rule."""

import math

import pytest
import torch
from operator_cases import BF16, F16, F32, assert_matches, broadly, full, interpreted, opchecked
from torch.nn import functional

import lorawave as lw
from lorawave import jit, ops, reference
from lorawave.dsl.errors import ArgumentError
from lorawave.kernels import tuning
from lorawave.ops.loss import Logits, head_loss


@pytest.fixture
def small_chunks(monkeypatch):
    """One group of tokens each. A test that takes it needs shapes of its own, for new plans."""
    monkeypatch.setattr(tuning, "CHUNK_BYTES", {True: 1, False: 1})


def head(tokens, features=72, words=600, dtype=BF16, kept=0.8, bias=False, size=1.0):
    tokens = (tokens,) if isinstance(tokens, int) else tokens
    target = torch.randint(words, tokens).masked_fill(torch.rand(tokens) >= kept, -100)
    return {
        "x": (size * torch.randn(*tokens, features)).to(dtype),
        "weight": (torch.randn(words, features) / max(features, 1) ** 0.5).to(dtype),
        "target": target,
    } | ({"bias": torch.randn(words).to(dtype)} if bias else {})


def loss(**options):
    return lambda library, **x: library.linear_cross_entropy(**x, **options)


def with_gradients(inputs, place, library=ops, **options):
    given = {k: x.to(place.device).requires_grad_(x.is_floating_point()) for k, x in inputs.items()}
    found = library.linear_cross_entropy(**given, **options)
    return found, *torch.autograd.grad(found.sum(), [given["x"], given["weight"]])


@pytest.mark.parametrize("tokens", [0, 1, 129, 600, (), (2, 0), (2, 3, 5)], ids=str)
def test_lengths(place, tokens):
    assert_matches(loss(reduction="sum"), head(tokens), place, frozen=("weight",))


@pytest.mark.parametrize("words", [1, 255, 256, 257, 5003, full(50257)])
def test_vocabularies(place, words):
    assert_matches(loss(reduction="sum"), head(70, words=words), place, frozen=("weight",))


@pytest.mark.parametrize("kept", [0.0, 0.1, 0.5, 1.0])
def test_chunks_with_any_share_of_ignored_tokens(place, small_chunks, kept):
    assert_matches(loss(reduction="sum"), head(777, kept=kept), place, frozen=("weight",))


@pytest.mark.parametrize("reduction", ["mean", full("none")])
def test_a_head_that_trains_over_several_chunks(place, small_chunks, reduction):
    assert_matches(loss(reduction=reduction), head(1100, 24, 300, kept=0.6, bias=True), place)


@broadly
@pytest.mark.parametrize(
    ("dtype", "reduction", "softcap"),
    [(F16, "none", 5.0), (F32, "mean", None), (F32, "none", 2), full(F16, "sum", None)],
    ids=str,
)
def test_options(place, dtype, reduction, softcap):
    inputs = head((2, 45), 70, 300, dtype, bias=True, size=3.0)
    assert_matches(loss(reduction=reduction, softcap=softcap), inputs, place)


@broadly
@pytest.mark.parametrize("frozen", [("x",), ("x", "weight"), ("x", "weight", "bias")], ids=str)
def test_any_tensors_may_be_frozen(place, frozen):
    assert_matches(loss(), head(40, 16, 300, bias=True), place, frozen)


@broadly
def test_another_ignore_index_and_strided_inputs(place):
    inputs = head((5, 9), 16, 30, kept=1.0)
    inputs["target"][:, ::2] = 3

    def call(library, x, weight, target):
        x, weight, target = x[:, :-1], weight.T.contiguous().T, target.int()[:, 1:]
        return library.linear_cross_entropy(x, weight, target, ignore_index=3, reduction="none")

    assert_matches(call, inputs, place)


@broadly
@pytest.mark.parametrize(("dtype", "reduction"), [(BF16, "mean"), (F16, "none")], ids=str)
def test_an_adapter_and_a_scale(place, dtype, reduction):
    inputs = head(70, 40, 300, dtype, size=0.3) | {
        "down": torch.randn(70, 5),
        "b": torch.randn(300, 5) / 2,
    }

    def call(library, x, weight, target, down, b):
        down, b = down.to(x.dtype), b.to(x.dtype)
        if library is ops:
            return head_loss(Logits(x, weight, None, down, b, 4.0, 9.0), target, -100, reduction)
        x, weight = 4 * torch.cat([x, down], 1), torch.cat([weight, b], 1)
        return library.linear_cross_entropy(x, weight, target, reduction=reduction, softcap=9.0)

    assert_matches(call, inputs, place, frozen=("weight",))


@pytest.mark.parametrize("size", [30.0, 1e3, 1e12])
@pytest.mark.parametrize("dtype", [BF16, full(F32)], ids=str)
def test_logits_far_above_the_targets(place, dtype, size):
    """Whole numbers make the logits exact, so the twin's own rounding allows for nothing."""
    inputs = head(150, dtype=dtype)
    inputs["x"] = (inputs["x"].float() * 2).round().to(dtype) * 2.0 ** round(math.log2(size) - 4)
    inputs["weight"] = (inputs["weight"].float() * 16).round().to(dtype)
    doubles = {name: x.double() if x.is_floating_point() else x for name, x in inputs.items()}
    exact = with_gradients(doubles, place, reference, reduction="sum")
    for found, expected in zip(with_gradients(inputs, place, reduction="sum"), exact):
        assert (found - expected).abs().max() <= 2.0**-7 * expected.abs().max()


@pytest.mark.parametrize("dtype", [BF16, full(F16), full(F32)], ids=str)
def test_targets_that_are_all_but_certain(place, dtype):
    inputs = head(70, dtype=dtype, kept=1.0)
    rows = functional.normalize(inputs["weight"].float())
    inputs |= {"x": (18 * rows[inputs["target"]]).to(dtype), "weight": rows.to(dtype)}
    assert_matches(loss(reduction="sum"), inputs, place, frozen=("weight",))
    assert 0 < with_gradients(inputs, place, reduction="sum")[0] < 0.05


@pytest.mark.parametrize("low", [-math.inf, torch.finfo(BF16).min])
def test_a_bias_that_rules_words_out(place, low):
    inputs = head(1100, 24, 800, bias=True)
    inputs["bias"][:520] = low
    inputs["target"] = inputs["target"].where(inputs["target"] >= 520, -100)
    assert_matches(loss(), inputs, place)


def test_nan_reaches_only_the_tokens_that_count(place):
    inputs = head(70, kept=1.0)
    inputs["x"][[3, 5]], inputs["target"][5] = math.nan, -100
    total, dx, _ = with_gradients(inputs, place, reduction="sum")
    assert total.isnan()
    assert dx.isnan().any(1).nonzero().tolist() == [[3]]
    assert not dx[5].any()


@interpreted
def test_the_mean_of_no_tokens_is_nan_with_zero_gradients_as_in_torch(place):
    mean, dx, dweight = with_gradients(head(9, 8, 20, kept=0.0), place)
    assert mean.isnan()
    assert not dx.any()
    assert not dweight.any()


@broadly
@pytest.mark.parametrize("bad", [-1, 20, 1 << 32])
def test_a_target_outside_the_vocabulary(place, monkeypatch, bad):
    inputs = head(9, 8, 20, kept=1.0)
    inputs["target"][4] = bad
    if place.device == "cpu":
        with pytest.raises(ArgumentError, match=rf"'target' holds {bad}, .* \[0, 20\)"):
            with_gradients(inputs, place)
        monkeypatch.setattr("lorawave.ops.loss._check_targets", lambda *_: None)
    losses, dx, _ = with_gradients(inputs, place, reduction="none")
    assert losses.isnan().nonzero().tolist() == dx.isnan().all(1).nonzero().tolist() == [[4]]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"x": torch.zeros(())}, r"'x' has shape \[\]"),
        ({"weight": torch.zeros(20, 7)}, r"'weight' has shape \[20, 7\]"),
        ({"weight": torch.zeros(0, 8)}, "'weight' has 0 rows"),
        ({"weight": torch.zeros(20, 8).half()}, "'weight' has dtype"),
        ({"target": torch.zeros(9)}, "'target' has dtype"),
        ({"target": [0] * 9}, "'target' must be a torch.Tensor"),
        ({"target": torch.zeros(8).long()}, r"'target' has shape \[8\], but must be \[9\]"),
        ({"bias": torch.zeros(19)}, r"'bias' has shape \[19\]"),
        ({"reduction": "avg"}, "'reduction' is 'avg'"),
        ({"softcap": 0}, "'softcap' is 0.0"),
        ({"softcap": math.nan}, "'softcap' is nan"),
        ({"ignore_index": 0.5}, "'ignore_index' must be an integer"),
    ],
)
def test_bad_arguments(change, message):
    with pytest.raises(ArgumentError, match=message):
        ops.linear_cross_entropy(**head(9, 8, 20, F32) | change)


def products(tokens, frozen, reduction):
    """The launches of products, and the bytes of the largest tensor that any kernel gets."""
    given = {name: x.to("meta") for name, x in head(tokens, 8, 8).items()}
    given["weight"] = torch.empty(100_000, 8, dtype=BF16, device="meta", requires_grad=not frozen)
    given["x"].requires_grad_()
    launches = []
    with jit.intercepted(lambda kernel, values: launches.append((kernel.__name__, values))):
        ops.linear_cross_entropy(**given, reduction=reduction).sum().backward()
    sizes = [x.untyped_storage().nbytes() for _, xs in launches for x in xs if torch.is_tensor(x)]
    names = "loss_exponentials", "loss_product", "loss_weight_gradient"
    return sum(name in names for name, _ in launches), max(sizes)


def test_the_products_are_few_and_memory_does_not_grow_with_the_tokens():
    assert [products(100, True, reduction)[0] for reduction in ("mean", "none")] == [2, 2]
    assert products(100, False, "mean")[0] == 3
    assert products(4096, True, "mean")[1] == products(65536, True, "mean")[1] <= 128 << 20


@interpreted
def test_a_second_backward_pass_gives_the_same(place):
    inputs = head(9, 8, 20, F32)
    trained = [inputs[name].requires_grad_() for name in ("x", "weight")]
    mean = ops.linear_cross_entropy(**inputs)
    first, second = (torch.autograd.grad(mean * n, trained, retain_graph=True) for n in (2, 1))
    assert all(torch.equal(a, 2 * b) for a, b in zip(first, second))


@broadly
def test_autocast(place):
    inputs = head(40, 16, 300, F32)
    with torch.autocast(place.device, BF16):
        found = with_gradients(inputs, place)
    rounded = {name: x.to(BF16) if x.is_floating_point() else x for name, x in inputs.items()}
    assert all(torch.equal(a, b.float()) for a, b in zip(found, with_gradients(rounded, place)))


@interpreted
def test_torch_func(place):
    x, weight, target = head((3, 9), 8, 20, F32).values()
    found, expected = (
        torch.func.grad(library.linear_cross_entropy, (0, 1))(x, weight, target)
        for library in (ops, reference)
    )
    torch.testing.assert_close(found, expected)


@pytest.mark.full
def test_the_custom_operator(place):
    assert opchecked(lambda: with_gradients(head(40, 16, 300, F32, bias=True), place)) == 2


@pytest.mark.full
@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_one_compiled_graph_serves_every_length(place, reduction):
    torch.compiler.reset()

    class Compiled:
        linear_cross_entropy = torch.compile(ops.linear_cross_entropy, fullgraph=True, dynamic=True)

    for tokens in (40, 700):
        inputs = head(tokens, 16, 300, F32)
        with torch.compiler.set_stance("default" if tokens == 40 else "fail_on_recompile"):
            found = with_gradients(inputs, place, Compiled, reduction=reduction)
        torch.testing.assert_close(found, with_gradients(inputs, place, reduction=reduction))


@pytest.mark.full
@pytest.mark.parametrize("target", ["sm_80", "sm_90a", "gfx942", "gfx1100", "trn2"])
def test_other_targets(target, small_chunks):
    from conftest import Place

    with lw.emulate(target):
        assert_matches(loss(), head(271, 40, 300, size=20.0), Place("cpu"))
