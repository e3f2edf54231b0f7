"""What a kernel takes: structured arguments, captured Python values, and tensors with no memory."""

from __future__ import annotations

import dataclasses
import functools
import types
from typing import NamedTuple

import numpy
import pytest
import torch
from tensors import assert_equal
from torch.testing._internal.two_tensor import TwoTensor

import lorawave as lw
from lorawave.dsl.errors import ArgumentError, DefinitionError

M, K = lw.symbols("M K")
ROWS = [lw.WorkgroupConstraint(M)]


class Shift(NamedTuple):
    by: lw.Memory[M]
    times: int = 1


@dataclasses.dataclass(frozen=True)
class Affine:
    scale: float
    shift: Shift | None = None
    negate: bool = False

    def apply(self, x):
        x = x * self.scale
        x = x if self.shift is None else x + lw.read(self.shift.by) * self.shift.times
        return -x if self.negate else x


@lw.kernel(ROWS)
def affine(x: lw.Memory[M], how: Affine, out: lw.Memory[M]):
    lw.write(how.apply(lw.read(x)), out)


@pytest.mark.parametrize("target", ["interpreter", "cpu", "trn2", "sm_80"])
def test_a_record_passes_its_fields(target, tmp_path):
    x, out = torch.arange(5.0), torch.empty(5)
    with lw.emulate(target) as launched:
        for times in (2, 3):
            affine(x, out=out, how=Affine(0.5, Shift(x + 1, times), True))
            assert_equal(out, -(x / 2 + (x + 1) * times))
        assert launched[0] is launched[1]
        if target in ("cpu", "trn2"):
            launched[0].save(tmp_path / "saved")
            lw.load(tmp_path / "saved")(x, Affine(2.0, Shift(x), True), out)
            assert_equal(out, -3 * x)
        if target == "interpreter":
            affine(x, Affine(3.0), out)
            assert_equal(out, 3 * x)
            affine(**{"x": x, "how.scale": 4.0, "out": out})
            assert_equal(out, 4 * x)


def test_errors_name_the_field():
    x = torch.ones(5)
    with pytest.raises(ArgumentError, match=r"'how.shift.by' of 'affine' has shape \[4\]"):
        affine(x, Affine(1.0, Shift(x[:4])), x)
    with pytest.raises(ArgumentError, match="'how' must be a Affine, not tuple"):
        affine(x, (1.0, None, False), x)
    with pytest.raises(ArgumentError, match=r"'how\.size' is unknown"):
        affine(**{"x": x, "how.scale": 4.0, "how.size": 1, "out": x})

    class Loose(NamedTuple):
        name: str

    with pytest.raises(DefinitionError, match=r"'loose\.name' of 'wrong' needs an annotation"):

        @lw.kernel(ROWS)
        def wrong(x: lw.Memory[M], loose: Loose): ...


FACTOR = 2.0


def global_factor():
    return FACTOR


class Settings:
    def __init__(self):
        self.number = 2.0

    @property
    def factor(self):
        return self.number


def ways():
    """Pairs of a function that gives a number, and one that changes it."""
    number, space, settings = 2.0, types.SimpleNamespace(inner={"k": [2.0]}), Settings()
    array, tensor, module = numpy.array([2.0]), torch.tensor(2.0), types.ModuleType("settings")
    module.factor = 2.0

    def rebind(value):
        nonlocal number
        number = value

    return {
        "closure": (lambda: number, rebind),
        "global": (lambda: global_factor(), functools.partial(globals().__setitem__, "FACTOR")),
        "item": (lambda: space.inner["k"][0], functools.partial(space.inner["k"].__setitem__, 0)),
        "property": (lambda: settings.factor, functools.partial(setattr, settings, "number")),
        "module": (lambda: module.factor, functools.partial(setattr, module, "factor")),
        "array": (lambda: array[0], array.fill),
        "tensor": (lambda: tensor.item(), tensor.fill_),
    }


@pytest.mark.parametrize("way", ways())
@pytest.mark.parametrize("as_constant", [False, True])
def test_a_captured_number_that_changes_takes_effect(way, as_constant):
    get, change = ways()[way]
    captured, traces = None if as_constant else get, []

    @lw.kernel(ROWS)
    def scale(x: lw.Memory[M], out: lw.Memory[M], given: lw.Const):
        traces.append(1)
        lw.write(lw.read(x) * (given or captured)(), out)

    x, out = torch.arange(4.0), torch.empty(4)
    arguments = x, out, get if as_constant else None
    compiled = lw.compile(scale, *arguments, target="interpreter")
    with lw.emulate("interpreter"):
        for call, factor in [(scale, 2.0), (scale, 3.0), (scale, 3.0), (compiled, 2.0)]:
            change(factor + 0)
            call(*arguments)
            assert_equal(out, x * factor)
    assert len(traces) == 3


def test_an_axis_name_may_be_used_again_for_a_size():
    N = lw.symbols("N")

    @lw.kernel([lw.WorkgroupConstraint(N)])
    def count(out: lw.Memory[N]):
        lw.write(lw.self_index(N), out)

    with lw.emulate("interpreter"):
        count(torch.empty(3))
        N = 5
        count(out := torch.empty(N))
    assert_equal(out, torch.arange(5.0))


def test_a_tensor_without_memory_of_its_own_is_refused(place):
    x, how = torch.ones(5, device=place.device), Affine(2.0)
    affine(x, how, out := torch.empty_like(x))
    freed = x.clone()
    freed.untyped_storage().resize_(0)
    fake = torch._subclasses.FakeTensorMode().from_tensor(x)
    for wrong, cause in [(fake, "FakeTensor"), (TwoTensor(x, x), "TwoTensor"), (freed, "freed")]:
        for arguments in [(wrong, how, out), (x, how, wrong)]:
            with pytest.raises(ArgumentError, match=cause):
                affine(*arguments)
    with pytest.raises(ArgumentError, match="no memory of its own"):
        torch.vmap(lambda row: affine(row, how, out))(x[None])
    affine(torch.nn.Parameter(x), how, out.as_subclass(type("Plain", (torch.Tensor,), {})))
    assert_equal(out, 2 * x)


def test_a_dtensor_is_refused(tmp_path):
    from torch.distributed.tensor import distribute_tensor, init_device_mesh

    store = torch.distributed.FileStore(str(tmp_path / "store"), 1)
    torch.distributed.init_process_group("gloo", store=store, rank=0, world_size=1)
    try:
        x = distribute_tensor(torch.ones(5), init_device_mesh("cpu", (1,)))
        with pytest.raises(ArgumentError, match=r"not a DTensor. Pass its to_local\(\)"):
            affine(x, Affine(2.0), torch.empty(5))
    finally:
        torch.distributed.destroy_process_group()


def test_a_loop_over_an_optional_argument_lapses_without_it(place):
    @lw.kernel([*ROWS, lw.TilingConstraint(K)])
    def add_rows(x: lw.Memory[M], rows: lw.Memory[M, K] | None, y: lw.Memory[M]):
        total = lw.read(x)
        if rows is not None:
            total = lw.iterate(K, [total])(lambda acc: acc + lw.sum(lw.read(rows), K))
        lw.write(total, y)

    x, y, rows = (torch.ones(shape, device=place.device) for shape in (5, 5, (5, 9)))
    for given, expected in ((rows, 10), (None, 1)):
        add_rows.tuned({K: 4})(x, given, y)
        assert y.tolist() == [expected] * 5
