"""Prints a kernel's graph after one pass, having checked that lowering kept its results."""

import torch
from fuzz.lowered import lowered

import lorawave as lw

SIZES = {"M": 40, "N": 70, "K": 50, "B": 3, "D": 12, "R": 8}


def after(stage, *constraints, exact=False):
    """Decorates a kernel. Tiles are padded to powers of two; a memory without a dtype is f32."""

    def decorate(function):
        kernel = lw.kernel(constraints, exact=exact)(function)
        expected, found = arguments(function), arguments(function)
        with lw.emulate("interpreter") as launched:
            kernel(*expected)
        stages = launched[0].stages | lowered(kernel)(*found)
        torch.testing.assert_close(found, expected)
        print(stages[stage])

    return decorate


def arguments(function):
    torch.manual_seed(0)
    return [
        kind(3)
        if kind in (int, float)
        else torch.randint(-3, 4, [SIZES[axis] for axis in kind.axes]).to(kind.dtype or lw.f32)
        for kind in function.__annotations__.values()
    ]
