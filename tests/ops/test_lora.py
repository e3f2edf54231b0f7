"""`lora_linear` and `dropout_mask`, forward and backward, under the tolerance rule."""

import random

import pytest
import torch
from operator_cases import (
    BF16,
    F16,
    F32,
    assert_matches,
    broadly,
    full,
    interpreted,
    layer,
    leaves,
    needs_gpu,
)

import lorawave as lw
from lorawave import ops, reference
from lorawave.compiled import emulation
from lorawave.runtime.launch import target_of


def dropping(library, **x):
    return library.lora_linear(**x, scaling=2.0, dropout_p=0.1, seed=7)


def plain(library, **x):
    return library.lora_linear(**x, scaling=0.5)


@pytest.mark.parametrize("tokens", [0, 1, 127, 128, 129, 1000, (), (2, 0), (2, 3, 5)], ids=str)
def test_lengths(place, tokens):
    assert_matches(dropping, layer(tokens, 200, 136, 16, BF16), place, frozen=("weight",))


@pytest.mark.parametrize("rank", [3, 16, 64, 256, full(0), full(1), full(17), full(512)])
def test_ranks(place, rank):
    assert_matches(dropping, layer(150, 200, 136, rank, BF16), place, frozen=("weight",))


@pytest.mark.full
@pytest.mark.parametrize(("tokens", "features", "outputs"), [(6200, 576, 576), (6200, 768, 384)])
def test_tiles_that_fit_narrow_widths(place, processors, tokens, features, outputs):
    processors(132)
    assert_matches(dropping, layer(tokens, features, outputs, 16, BF16), place, frozen=("weight",))


@pytest.mark.full
def test_a_high_rank_over_many_tokens_which_a_gpu_rounds_once(place):
    assert_matches(plain, layer(600, 136, 72, 40, BF16), place, frozen=("weight",))


@broadly
@pytest.mark.parametrize("rank", [1, 3, 17])
def test_ragged_tiles(place, rank):
    inputs = layer(33, 70, 65, rank, F16, F16) | {"bias": torch.randn(65).to(F16)}
    assert_matches(plain, inputs, place)


@interpreted
@pytest.mark.parametrize(("features", "outputs", "rank"), [(0, 5, 2), (5, 0, 2), (5, 5, 0)])
def test_empty_layers(place, features, outputs, rank):
    inputs = layer(4, features, outputs, rank) | {"bias": torch.randn(outputs)}
    assert_matches(dropping, inputs, place)


VIEWS = {
    "sliced": lambda x: torch.cat([x, x, x])[1 : 1 + 2 * len(x) : 2],
    "broadcast": lambda x: x[:1].expand(x.shape),
    "transposed": lambda x: x.T.contiguous().T,
    "unaligned": lambda x: torch.cat([x, x[:, :3]], 1)[:, 1:-2],
    "strided features": lambda x: torch.cat([x, x], 1)[:, ::2],
}


@pytest.mark.parametrize("view", [*list(VIEWS)[:2], *map(full, list(VIEWS)[2:])])
def test_strides(place, view):
    def call(library, **x):
        names = ("x", "weight") if view == "broadcast" else x
        return dropping(library, **x | {name: VIEWS[view](x[name]) for name in names})

    assert_matches(call, layer(70, 72, 136, 16, BF16), place, frozen=("weight",))


def test_a_transposed_weight(place):
    def call(library, weight, **x):
        return dropping(library, weight=weight.T.contiguous().T, **x)

    assert_matches(call, layer(70, 72, 136, 16, BF16), place, frozen=("weight",))


@broadly
@pytest.mark.parametrize("seed", range(10))
def test_random_problems(place, seed):
    rng = random.Random(seed)
    torch.manual_seed(seed)
    dtype = rng.choice([F32, F16, BF16])
    tokens = [rng.randint(1, 25) for _ in range(rng.randint(1, 2))]
    sizes = rng.randint(1, 200), rng.randint(1, 200), rng.choice([1, 4, 8, 24, 70])
    inputs = layer(tokens, *sizes, dtype, rng.choice([F32, dtype]))
    if rng.random() < 0.5:
        inputs["bias"] = torch.randn(sizes[1]).to(rng.choice([F32, dtype]))
    flipped = [name for name in inputs if rng.random() < 0.3]
    frozen = tuple(name for name in inputs if rng.random() < 0.3)
    options = {"scaling": rng.uniform(-2, 2), "dropout_p": rng.choice([0, 0.5]), "seed": seed}

    def call(library, **x):
        x |= {name: x[name].transpose(0, -1).contiguous().transpose(0, -1) for name in flipped}
        return library.lora_linear(**x, **options)

    assert_matches(call, inputs, place, frozen)


@pytest.mark.parametrize("p", [1e-9, 0.9, 1.0])
def test_extreme_dropout(place, p):
    def call(library, **x):
        return library.lora_linear(**x, dropout_p=p, seed=1)

    assert_matches(call, layer(40, 72, 64, 16, BF16), place, frozen=("weight",))


@broadly
def test_sums_of_ones_are_exact_on_the_first_call(place):
    ones = {name: torch.ones_like(x) for name, x in layer(600, 4, 4, 2).items()}
    inputs = leaves(ones | {"bias": torch.ones(4)}, place.device)
    ops.lora_linear(**inputs).sum().backward()
    found = [inputs[name].grad.unique().tolist() for name in ("lora_a", "lora_b", "bias")]
    assert found == [[2400], [2400], [600]]


@broadly
def test_a_small_update_is_not_merged_into_the_weight(place):
    """1 + 0.001 rounds to 1 in bf16. Here the frozen product cancels, and leaves the update."""
    x = torch.tensor([[1.0, -1.0] * 4], dtype=BF16, device=place.device)
    weight, b = x.new_ones(8, 8), torch.full((8, 1), 0.001, device=place.device)
    found = ops.lora_linear(x, weight, x.float(), b)
    torch.testing.assert_close(found, torch.full_like(found, 0.008))


@pytest.mark.parametrize(
    ("trained", "kernels"),
    [
        ("x", ["lora_down", "lora_up"]),
        ("weight", ["lora_up"]),
        ("lora_a", ["lora_down", "lora_gradient"]),
        ("lora_b", ["lora_gradient"]),
        ("bias", ["column_sums"]),
    ],
)
def test_only_the_gradients_asked_for_are_computed(trained, kernels):
    inputs = layer(9, 8, 8, 2) | {"bias": torch.zeros(8)}
    inputs[trained].requires_grad_()
    with lw.emulate("interpreter") as launched:
        dropping(ops, **inputs).sum().backward()
    assert [kernel.name for kernel in launched[2:]] == kernels


@interpreted
def test_only_the_thin_activation_and_the_seed_are_saved(place):
    inputs = leaves(layer(50, 64, 64, 8, BF16), "cpu")
    y = dropping(ops, **inputs)
    saved = [x for x in y.grad_fn.saved_tensors if x is not None]
    own = {x.data_ptr() for x in inputs.values()}
    assert [x.shape for x in saved if x.data_ptr() not in own] == [(), (50, 8)]


def test_lengths_and_ranks_take_few_compiles():
    with lw.emulate("interpreter") as launched:
        for n in range(1, 41):
            inputs = layer(1 + n % 7 * 43, 8, 8, 1 + n * n // 16)
            inputs["lora_b"].requires_grad_()
            ops.lora_linear(**inputs).sum().backward()
    names = [kernel.name for kernel in set(launched)]
    assert max(names.count("lora_up"), names.count("lora_gradient")) <= 3


def test_forty_lengths_take_few_compiles(place, processors):
    processors(None)
    with lw.emulate(emulation.target or target_of(torch.device(place.device))) as launched:
        for tokens in range(1, 1001, 25):
            inputs = leaves(layer(tokens, 200, 136, 16, BF16), place.device)
            dropping(ops, **inputs | {"weight": inputs["weight"].detach()}).sum().backward()
    names = [kernel.name for kernel in set(launched)]
    assert {"lora_gradient", "lora_gradients"} & set(names)
    assert max(map(names.count, names)) <= 2 * 3  # A kernel may serve both directions.


@pytest.mark.parametrize("shape", [(), (7,), (0, 3), (3, 0), (2, 3, 65, 131)], ids=str)
@pytest.mark.parametrize("seed", [0, -1, 2**64 - 2, 1 << 40])
def test_the_mask_is_its_twins(place, shape, seed):
    with torch.device(place.device):
        assert torch.equal(*(x.dropout_mask(shape, 0.3, seed) for x in (ops, reference)))


@pytest.mark.parametrize("p", [0.0, 1e-9, 0.001, 0.1, 0.5, 1.0])
def test_the_mask_keeps_the_right_share(place, p):
    keep = ops.dropout_mask((512, 512), p, torch.tensor(5, device=place.device)).float()
    assert abs(keep.mean().item() - (1 - p)) <= 4 * (p * (1 - p)) ** 0.5 / 512


def test_neighbours_and_seeds_are_independent():
    first, second = (reference.dropout_mask((512, 512), 0.5, seed) for seed in (1, 2))
    for other in [second, *(first.roll(step, dim) for step in (1, 8) for dim in (0, 1))]:
        assert abs((first == other).float().mean() - 0.5) < 2 / 512


@needs_gpu
@pytest.mark.full
def test_an_input_with_offsets_past_32_bits():
    """Only the last tokens, which start at element 2^31, are not zero."""

    def call(library, x, **rest):
        if library is reference:
            return plain(library, x=x, **rest)
        return plain(library, x=torch.cat([x.new_zeros(1 << 19, 4096), x]), **rest)[1 << 19 :]

    assert_matches(call, layer(70, 4096, 64, 16, BF16), torch.empty(0, device="cuda"))


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("x", torch.zeros(())),
        ("x", torch.zeros(3, 8, dtype=torch.int32)),
        ("weight", torch.zeros(8, 6)),
        ("weight", torch.zeros(6, 8, dtype=BF16)),
        ("weight", torch.zeros(6, 8, device="meta")),
        ("weight", torch.zeros(6, 8).to_sparse()),
        ("lora_a", torch.zeros(8, 2)),
        ("lora_a", None),
        ("lora_b", torch.zeros(6, 3)),
        ("lora_b", torch.zeros(6, 2, dtype=torch.float64)),
        ("bias", torch.zeros(1, 6)),
        ("scaling", torch.ones(())),
        ("dropout_p", -0.1),
        ("seed", torch.zeros((), dtype=torch.int32)),
        ("seed", 1 << 64),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_wrong_arguments_are_named_before_any_launch(name, value):
    with lw.emulate("interpreter") as launched, pytest.raises(ValueError, match=f"'{name}'"):
        ops.lora_linear(**layer(3, 8, 6, 2) | {"dropout_p": 0.5, name: value})
    assert launched == []


@pytest.mark.parametrize(("name", "shape", "p"), [("shape", (2, -1), 0.5), ("p", (2,), 2)])
def test_wrong_masks_are_refused(name, shape, p):
    with pytest.raises(ValueError, match=f"'{name}'"):
        ops.dropout_mask(shape, p, 0)
