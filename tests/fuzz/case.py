"""A generated kernel with its arguments, and its comparison with the interpreter."""

import linecache
import math
from dataclasses import dataclass

import torch

import lorawave as lw
from lorawave.dsl.errors import ResourceError


@dataclass
class Buffer:
    """A memory argument: a view into a larger storage, all of which is compared.

    `role` is "input", "divisor" (an input of powers of two), "output", "sum" (an output of
    atomics) or "inexact" (an output that is compared with a tolerance).
    """

    name: str
    axes: tuple
    dtype: torch.dtype
    role: str
    shape: tuple
    strides: tuple
    offset: int

    def storage(self, generator):
        length = self.offset + sum(n * step for n, step in zip(self.shape, self.strides)) + 8
        if self.role in ("output", "inexact"):
            poison = math.nan if self.dtype.is_floating_point else 0x55
            return torch.full([length], poison, dtype=self.dtype)
        values = torch.randint(-3, 4, [length], generator=generator)
        if self.role == "divisor":
            values = 2 ** (values % 3)
        return (values.abs() if self.dtype == lw.u8 else values).to(self.dtype)

    def view(self, storage):
        return storage.as_strided(self.shape, self.strides, self.offset)


class WrongResult(AssertionError):
    pass


@dataclass
class Case:
    seed: int
    source: str
    buffers: list
    scalars: dict

    def __str__(self):
        notes = [
            f"# {x.name}: {x.role}, shape {x.shape}, strides {x.strides}, offset {x.offset}"
            for x in self.buffers
        ]
        return "\n".join([self.source, *notes, f"# {self.scalars}"])

    def kernel(self):
        file, scope = f"<seed {self.seed}>", {}
        linecache.cache[file] = (len(self.source), None, self.source.splitlines(True), file)
        exec(compile(self.source, file, "exec"), scope)
        return scope["generated"]

    def run(self, kernel, device):
        """Gives every buffer's storage after a call of `kernel`."""
        generator = torch.Generator().manual_seed(self.seed)
        storages = [buffer.storage(generator).to(device) for buffer in self.buffers]
        kernel(*map(Buffer.view, self.buffers, storages), *self.scalars.values())
        return [storage.cpu() for storage in storages]

    def check(self, device="cpu", wrap=lambda kernel: kernel):
        """Runs `wrap(kernel)` on the device. Gives the error, if it does not fit."""
        kernel = self.kernel()
        with lw.emulate("interpreter"):
            expected = self.run(kernel, "cpu")
        try:
            found = self.run(wrap(kernel), device)
        except ResourceError as refusal:
            return refusal
        for buffer, ours, right in zip(self.buffers, found, expected):
            _compare(buffer, ours, right)
        return None


def _compare(buffer, found, expected):
    if buffer.role == "inexact":
        wrong = ~torch.isclose(found, expected, rtol=1e-4, atol=1e-5, equal_nan=True)
    else:
        wrong = (found != expected) & ~(found.isnan() & expected.isnan())
    if len(inside := buffer.view(wrong).nonzero()):
        at = tuple(inside[0].tolist())
        raise WrongResult(
            f"{len(inside)} of {math.prod(buffer.shape)} elements of {buffer.name} are wrong: "
            f"{list(at)} is {buffer.view(found)[at]}, not {buffer.view(expected)[at]}"
        )
    if wrong.any():
        raise WrongResult(f"{wrong.sum()} elements outside {buffer.name} were written")
