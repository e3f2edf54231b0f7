"""Axes that are sized by a number or by other axes."""

import pytest
import stock_runtime
import sympy
import torch
from tensors import assert_equal, poisoned, whole

import lorawave as lw
from lorawave import Memory, Register, TilingConstraint, WorkgroupConstraint
from lorawave.dsl.errors import ArgumentError, AxisError, DefinitionError

B, C, D, M, N, P, R, S, T = lw.symbols("B C D M N P R S T")


@lw.kernel([WorkgroupConstraint(M), WorkgroupConstraint(N // 2)])
def pairs(x: Memory[M, N], gated: Memory[M, N // 2], both: Memory[M, N // 2, 2]):
    i = lw.self_index(N // 2)
    lw.write(lw.read(x, {N: i}) * lw.read(x, {N: i + N // 2}), gated)
    lw.write(lw.read(x, {N: 2 * i + lw.self_index(2)}), both)


def pairs_call(m, n, place):
    outputs = (poisoned(shape, lw.f32, place) for shape in ((m, n // 2), (m, n // 2, 2)))
    x = whole((m, n), lw.f32, place)
    halves = x[:, : n // 2] * x[:, n // 2 : n // 2 * 2]
    return [x, *outputs], [halves, x[:, : n // 2 * 2].unflatten(1, (n // 2, 2))]


@lw.kernel([WorkgroupConstraint(B), TilingConstraint(T)], sizes={T: P * S})
def paged(table: Memory[B, P], cache: Memory[C, S, D], out: Memory[B, D]):
    token = lw.self_index(T)

    @lw.iterate(T, init_args=[Register[B, D](0.0)])
    def total(acc):
        page = lw.read(table, {P: token // S})
        return acc + lw.sum(lw.read(cache, {C: page, S: token % S}), T)

    lw.write(total, out)


def paged_call(pages, slots, place):
    table = torch.randint(9, (3, pages), device=place.device)
    cache, out = whole((9, slots, 8), lw.f32, place), poisoned((3, 8), lw.f32, place)
    return [table, cache, out], [cache[table].sum((1, 2))]


CASES = {
    "pairs": (pairs, pairs_call, [(5, 70), (3, 7), (2, 1)]),
    "paged": (paged, paged_call, [(7, 16), (2, 5), (0, 5)]),
}


@pytest.mark.parametrize("case", CASES)
def test_sizes_follow_the_call(place, case):
    kernel, call, shapes = CASES[case]
    for shape in shapes:
        arguments, expected = call(*shape, place)
        kernel(*arguments)
        assert_equal(arguments[-len(expected) :], expected)


@pytest.mark.full
@pytest.mark.parametrize("target", ["cpu", "trn2"])
@pytest.mark.parametrize("case", CASES)
def test_a_saved_file_knows_the_sizes(case, target, tmp_path):
    kernel, call, shapes = CASES[case]
    host, path = torch.empty(0), tmp_path / "saved"
    calls = [call(*shape, host) for shape in shapes]
    lw.compile(kernel, *calls[0][0], target=target).save(path)
    if target == "cpu":
        found = stock_runtime.run(path, case, [x for x, _ in calls[:2]], "local-task")
        assert_equal(found, [x for _, x in calls[:2]])
    with lw.emulate(target):
        for arguments, expected in calls:
            lw.load(path)(*arguments)
            assert_equal(arguments[-len(expected) :], expected)
    if case == "pairs":
        wrong = [torch.ones(5, 9), *calls[0][0][1:]]
        with pytest.raises(ArgumentError, match="N // 2 has the size 4, as N is 9"):
            lw.load(path)(*wrong)
        if target == "cpu":
            with pytest.raises(AssertionError, match="the size along N // 2 must be"):
                stock_runtime.run(path, case, [wrong], "local-task")


@pytest.mark.parametrize(
    ("size", "expected"),
    [
        (5, 5),
        (N * N - 2 * M + 1, 44),
        ((N + 3) // 4, 2),
        (sympy.ceiling(N / M), 3),
        (N % M, 1),
        (sympy.Min(N, 4) + sympy.Max(M, 2), 7),
        (M - N, 0),
        (N // (M - 3), 0),
    ],
    ids=str,
)
@pytest.mark.parametrize("target", ["interpreter", "trn2"])
def test_an_axis_that_no_tensor_has(size, expected, target):
    @lw.kernel([TilingConstraint(T)], sizes={T: R + 1, R: size})
    def count(x: Memory[M, N], out: Memory[()]):
        lw.iterate(T)(lambda: lw.atomic_add(lw.broadcast(1.0, T), out))

    with lw.emulate(target):
        count(torch.ones(3, 7), out := torch.zeros(()))
    assert out == expected + 1


def test_tunings_splits_and_optional_arguments():
    @lw.kernel([TilingConstraint(2 * N)])
    def count(x: Memory[N] | None, out: Memory[1]):
        lw.write(0 if x is None else -1, out)
        if x is not None:
            lw.iterate(2 * N)(lambda: lw.atomic_add(lw.broadcast(1.0, 2 * N), out))

    with lw.emulate("interpreter") as launched:
        for kernel, x, expected in (
            (count.tuned({2 * N: 5}), torch.ones(6), 11),
            (count.split(N, B), torch.ones(2, 4), 15),
            (count, None, 0),
        ):
            kernel(x, out := torch.ones(1))
            assert out == expected
    assert launched[0]._program.division.tile_sizes == {"2 * N": 5}


def test_a_tensor_must_have_the_size():
    x, gated = torch.ones(2, 8), torch.ones(2, 4)
    with pytest.raises(ArgumentError, match=r"'gated'.*N // 2 has the size 4, as N is 8"):
        pairs(x, torch.ones(2, 5), torch.ones(2, 5, 2))
    with pytest.raises(ArgumentError, match=r"'both'.*\[2, 4, 3\].*the axis 2 has the size 2"):
        pairs(x, gated, torch.ones(2, 4, 3))


def test_a_size_has_a_limit():
    @lw.kernel([TilingConstraint(T)], sizes={T: N**4})
    def long(x: Memory[N]):
        lw.iterate(T)(lambda: lw.write(1, x, {N: lw.self_index(T)}))

    with pytest.raises(ArgumentError, match=r"T would be 1\d+, which is over 2\*\*60"):
        long(torch.empty(100000))


@pytest.mark.full
def test_an_exported_module_follows_dynamic_sizes(tmp_path):
    total = lw.function(paged, outputs={"out": "cache"})

    class Paged(torch.nn.Module):
        def forward(self, table, cache):
            return total(table, cache)

    calls = [paged_call(pages, 16, torch.empty(0)) for pages in (7, 2, 30)]
    free = {1: torch.export.Dim("pages")}
    exported = lw.export(Paged(), *calls[0][0][:2], dynamic_shapes=(free, None))
    exported.save(path := tmp_path / "paged.vmfb")
    found = stock_runtime.run(path, "main", [x[:2] for x, _ in calls], "local-task")
    assert_equal(found, [x for _, x in calls])


@pytest.mark.parametrize(
    ("sizes", "message"),
    [
        ({T: N / 2}, "N/2 is no size for an axis"),
        ({T: -1}, "-1 is no size"),
        ({T: 1.5}, "1.5 is no size"),
        ({T: 2 * P}, r"2 \* P needs that of P"),
        ({T: R, R: T}, "needs that of R"),
        ({"T": 2}, "sizes is a dict from axes"),
    ],
)
def test_wrong_sizes(sizes, message):
    with pytest.raises(DefinitionError, match=message):

        @lw.kernel(sizes=sizes)
        def wrong(x: Memory[N]): ...


def test_an_expression_is_an_axis_only_once_declared():
    @lw.kernel()
    def wrong(x: Memory[N]):
        lw.write(lw.sum(lw.self_index(N // 2)), x)

    with pytest.raises(AxisError, match=r"N // 2 is not an axis.*sizes="):
        wrong(torch.ones(4))
