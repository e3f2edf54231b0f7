"""Prints a kernel's graph after one pass, having checked that lowering kept its results."""

import contextlib
from unittest import mock

import torch
from fuzz.lowered import lowered

import lorawave as lw
from lorawave.codegen import gpu
from lorawave.dsl.interpreter import interpret

SIZES = {"M": 40, "N": 70, "K": 50, "B": 3, "D": 12, "R": 8}
ALIGNED = {"M": 136, "N": 200, "K": 136, "D": 32}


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


def scheduled(target, *constraints):
    """Decorates a kernel, and prints it with its waits. Nothing is emitted or compiled."""

    class Scheduled(Exception):
        pass

    def decorate(function):
        kernel = lw.kernel(constraints)(function)
        expected, found = arguments(function, ALIGNED), arguments(function, ALIGNED)
        with lw.emulate("interpreter"):
            kernel(*expected)
        stopped = mock.patch.object(gpu, "emit_function", side_effect=Scheduled)
        with stopped as emit, contextlib.suppress(Scheduled):
            lw.compile(kernel, *found, target=target)
        program = emit.call_args.args[0].solution.program
        interpret(program, dict(zip(function.__annotations__, found)), ALIGNED)
        torch.testing.assert_close(found, expected)
        print(program)

    return decorate


def arguments(function, sizes=SIZES):
    torch.manual_seed(0)
    return [
        kind(3)
        if kind in (int, float)
        else torch.randint(-3, 4, [sizes[axis] for axis in kind.axes]).to(kind.dtype or lw.f32)
        for kind in function.__annotations__.values()
    ]
