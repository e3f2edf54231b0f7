"""Tiles follow the classes of a call's sizes, and the number of multiprocessors."""

import functools

import pytest
import torch
from conftest import Place, places
from operator_cases import BF16, F32, assert_matches, full, heads, layer
from sample_kernels import K, M, N, gemm
from tensors import assert_equal, poisoned, whole

import lorawave as lw
from lorawave import jit, ops
from lorawave.codegen import targets
from lorawave.codegen.sizes import length_class
from lorawave.kernels.linear import Down, Epilogue, P, Up, lora_down, lora_up
from lorawave.kernels.tuning import SLAB_QUERIES
from lorawave.runtime.binding import specialize


@lw.kernel([lw.WorkgroupConstraint(M), lw.TilingConstraint(N)])
def log_sums(x: lw.Memory[M, N], out: lw.Memory[M]):
    @lw.iterate(N, init_args=[lw.Register[M, lw.f32](0.0)])
    def total(acc):
        return acc + lw.sum(lw.exp(lw.cast(lw.read(x), lw.f32)), N)

    lw.write(lw.log(total), out)


@lw.kernel([lw.WorkgroupConstraint(P), lw.WorkgroupConstraint(M), lw.TilingConstraint(N)])
def both_ways(
    x: lw.Memory[M, N],
    u: lw.Memory[M, P],
    xb: lw.Memory[M, P],
    b: lw.Memory[N, P],
    xu: lw.Memory[N, P],
):
    rows = lw.read(u)

    @lw.iterate(N, [lw.Register[M, P](0.0)])
    def total(acc):
        tile = lw.read(x)
        lw.atomic_add(lw.mma(tile, rows, lw.Register[N, P](0.0)), xu)
        return lw.mma(tile, lw.cast(lw.read(b), x.dtype), acc)

    lw.write(total, xb)


def meta(*shapes, dtype=BF16):
    return [torch.empty(shape, dtype=dtype, device="meta") for shape in shapes]


def chosen(kernel, *arguments, **options):
    return for_launch(kernel, kernel._definition.flatten(arguments, {}), **options)


def for_launch(kernel, values, target="sm_90a", processors=None):
    program, _, call = kernel._bind(values)
    spec = specialize(call, program.held, target in targets.GPUS)
    return kernel._tuned(program, spec, target, call.sizes)[1].choose(call.sizes, processors).tiles


def product(m, n, k=4096, kernel=gemm, **options):
    tiles = chosen(kernel, *meta((m, k), (n, k), (m, n)), 1.0, **options)
    return tiles.get("M"), tiles.get("N")


def launches(run):
    calls = []
    with jit.intercepted(lambda kernel, values: calls.append((kernel, values))):
        run()
    return calls


def test_a_length_lies_in_its_class():
    for size in range(1, 5000):
        low, high = length_class(size)
        assert low <= size <= high <= 1.5 * low
        assert length_class(low) == length_class(high) == (low, high)


@pytest.mark.parametrize(
    ("m", "n", "tiles"),
    [
        (8192, 8192, (128, 256)),
        (8192, 1024, (128, 256)),
        (8192, 768, (128, 192)),  # Two waves either way.
        (8192, 576, (256, 160)),  # One wave.
        (16384, 384, (128, 192)),
        (512, 4096, (128, 128)),
        (512, 4480, (128, 160)),
        (512, 6528, (128, 224)),
        (283, 8704, (96, 256)),  # The rows become the instruction's columns.
        (340, 8192, (176, 128)),
        (274, 8192, (144, 128)),
        (256, 4096, (64, 128)),
        (1, 4096, (64, 64)),
        (8192, 16, (64, 16)),
    ],
)
def test_products_fill_whole_waves_without_waste(m, n, tiles):
    assert product(m, n) == tiles


def test_small_tiles_take_long_steps():
    assert chosen(gemm, *meta((256, 4096), (1024, 4096), (256, 1024)), 1.0)["K"] == 128


@pytest.mark.full
@pytest.mark.parametrize("where", dict.fromkeys([*places(), "sm_90a"]))
@pytest.mark.parametrize(("tokens", "dtype"), [(96, F32), (176, BF16)])
def test_ragged_tokens_as_the_columns_give_right_results(where, tokens, dtype):
    with Place(where).active() as place:
        shapes = (100, 72), (264, 72), (100, 16), (264, 16), (264,)
        x, weight, down, b, bias = (whole(shape, BF16, place) for shape in shapes)
        y, tiles = (
            poisoned((100, 264), dtype, place),
            {lw.symbols("T"): tokens, N: 256 if tokens < 128 else 128},
        )
        lora_up.tuned(tiles, "sm_90a")(x, weight, y, Epilogue(bias), Up(down, b))
    assert_equal(y, (x.float() @ weight.float().T + down.float() @ b.float().T + bias).to(dtype))


def test_the_number_of_processors_counts():
    assert product(512, 4096, processors=64) == (128, 256)
    assert product(1024, 4096) == (128, 256)
    assert product(1024, 4096, processors=256) == (128, 128)


@pytest.mark.parametrize("target", [x for x in targets.NAMES if x != "sm_75"])  # It lacks bf16.
@pytest.mark.parametrize(("rank", "tile"), [(8, 16), (16, 16), (24, 32), (64, 64)])
def test_a_short_width_gets_a_short_tile(target, rank, tile):
    x, a, down, weight, b = meta((4096, 512), (rank, 512), (4096, rank), (512, 512), (512, rank))
    assert chosen(lora_down, x, Down(a, down, 1.0), target=target)["P"] == tile
    assert chosen(lora_up, x, weight, x, Epilogue(), Up(down, b), target=target)["P"] == tile


@pytest.mark.parametrize(
    ("tokens", "width", "tiles"),
    [(4096, 4096, (64, 256)), (8192, 4096, (128, 128)), (8192, 576, (64, 192))],
)
def test_taller_tiles_save_atomic_additions(tokens, width, tiles):
    (b,) = meta((width, 16), dtype=F32)
    found = chosen(both_ways, *meta((tokens, width), (tokens, 16), (tokens, 16)), b, b)
    assert (found["M"], found["N"]) == tiles


def test_a_reduction_over_long_rows_fills_the_gpu():
    tiles = chosen(log_sums, *meta((4096, 32000), (4096,)))
    assert 4096 // tiles["M"] >= 4 * targets.GPUS["sm_90a"].processors
    assert tiles["M"] * tiles["N"] == 4096
    assert chosen(log_sums, *meta((1 << 20, 64), (1 << 20,))) == {"M": 64, "N": 64}


def test_an_axis_beside_a_product_gets_a_tile(place):
    J = lw.symbols("J")

    @lw.kernel([lw.WorkgroupConstraint(M), lw.TilingConstraint(K), lw.TilingConstraint(J)])
    def scaled(a: lw.Memory[M, K], b: lw.Memory[N, K], x: lw.Memory[M, J], c: lw.Memory[M, N]):
        zeros = lw.Register[M, N, lw.f32](0.0)
        total = lw.iterate(K, [zeros])(lambda acc: lw.mma(lw.read(a), lw.read(b), acc))
        scale = lw.iterate(J, [lw.Register[M, lw.f32](0.0)])(lambda s: s + lw.sum(lw.read(x), J))
        lw.write(total * scale, c)

    a, b, x = (torch.randint(-2, 3, s).to(place.device) for s in ((150, 72), (64, 72), (150, 200)))
    values = a.to(BF16), b.to(BF16), x.float(), torch.full((150, 64), torch.nan, device=a.device)
    assert chosen(scaled, *values)["J"] >= 64
    scaled(*values)
    assert torch.equal(values[3], a.float() @ b.float().T * x.sum(1, keepdim=True))


@pytest.mark.parametrize("target", ["cpu", "sm_80", "sm_90a", "gfx942"])
@pytest.mark.parametrize("width", [576, 768, 4096])
def test_all_lengths_share_a_few_choices(target, width):
    found = {product(m, width, target=target) for m in range(1, 20000, 61)}
    assert len(found) <= {"cpu": 1, "sm_90a": 16}.get(target, 6)


@pytest.mark.parametrize("target", targets.NAMES)
@pytest.mark.parametrize("lengths", [(1, 17, 40, 300, 4000), (4096, 9000)], ids=["whole", "parts"])
def test_a_growing_cache_keeps_its_tiles(target, lengths):
    found = []
    for keys in lengths:
        inputs = heads(1, 2, 1, keys, 64, BF16, 1) | {"bias": torch.zeros(1, 2, 1, keys)}
        call, *_ = launches(functools.partial(ops.attention, **inputs))
        found.append(for_launch(*call, target=target))
    assert all(tiles == found[0] for tiles in found)
    assert target not in targets.GPUS or found[0]["M"] == 64


@pytest.mark.parametrize(("length", "tile"), [(1153, 64), (1408, 64), (1409, 128), (1536, 128)])
def test_smaller_tiles_fill_an_idle_gpu_while_they_fit_one_wave(length, tile):
    inputs = heads(1, 6, length, length, 256, BF16)
    (call,) = launches(functools.partial(ops.attention, **inputs))
    assert for_launch(*call)["M"] == tile


@pytest.mark.parametrize(
    ("count", "size", "kinds"),
    [(6, 256, ["dkv"]), (7, 256, ["dk_or_dv"]), (60, 192, ["dk_or_dv"]), (60, 256, ["dkv"] * 2)],
)
def test_few_tiles_find_the_gradients_of_wide_keys_and_values_in_one_launch(count, size, kinds):
    q = torch.zeros(1, count, 1280, size, dtype=BF16, requires_grad=True)
    with lw.emulate("sm_90a"):
        names = [x.__name__ for x, _ in launches(lambda: ops.attention(q, q, q).backward(q))]
    assert names[names.index("attention_dq") + 1 :] == [f"attention_{x}" for x in kinds]


@pytest.mark.parametrize("target", targets.NAMES)
def test_no_two_workgroups_share_a_slab_of_queries(target):
    q = torch.zeros(1, 1, 3, 64, dtype=BF16, requires_grad=True)
    found = launches(lambda: ops.attention(q, q, q).backward(q))
    (dq,) = [launch for launch in found if launch[0].__name__ == "attention_dq"]
    assert for_launch(*dq, target=target)["M"] % SLAB_QUERIES == 0


def test_tuned_tiles_and_waves_win():
    assert product(1, 4096, kernel=gemm.tuned({M: 128, N: 256})) == (None, None)
    assert product(1, 4096, kernel=gemm.tuned({N: 128})) == (64, None)
    assert product(1, 4096, kernel=gemm.tuned(waves=8)) == (128, 256)


def test_classes_that_choose_alike_share_their_code(processors):
    processors(None)
    shapes = [(8192, 8192), (3000, 2048), (1 << 20, 1024)]
    calls = [(*meta((m, 64), (n, 64), (m, n)), 1.0) for m, n in shapes]
    assert len({lw.compile(gemm, *x, target="trn2") for x in calls}) == 1


@pytest.mark.parametrize("target", ["trn2", full("cpu")])
def test_a_saved_file_does_not_depend_on_the_examples_sizes(target, tmp_path):
    for n in (8, 4096):
        lw.compile(gemm, *meta(*[(n, n)] * 3), 1.0, target=target).save(tmp_path / str(n))
    assert (tmp_path / "8").read_bytes() == (tmp_path / "4096").read_bytes()


@pytest.mark.full
@pytest.mark.parametrize("tokens", [100, 300])
def test_small_tiles_give_right_results(place, processors, tokens):
    processors(24)
    inputs = layer(tokens, 1100, 1100, 16, BF16)
    assert_matches(lambda lib, **x: lib.lora_linear(**x, dropout_p=0.1, seed=7), inputs, place)
    inputs = heads(1, 2, tokens, tokens, 64, BF16, 1)
    assert_matches(lambda lib, **x: lib.attention(**x, causal=True), inputs, place)
