"""Executes NKI source, passes arrays in and out, and reports mistakes at the source's line."""

from __future__ import annotations

import builtins
import linecache
import os
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np

from lorawave.dsl.errors import EmulationError, Location
from lorawave.dsl.source import read_source
from lorawave.emulators.nki import blas, dtypes, lnc
from lorawave.emulators.nki.core import RUNNING, Core, Counts, Violation
from lorawave.emulators.nki.enums import MemoryRegion
from lorawave.emulators.nki.package import MODULES
from lorawave.emulators.nki.tensor import Allocation, Tensor, dense_steps


class Module:
    """NKI source, executed with stand-ins for the `nki` package that nothing else sees.

    The source is ordinary Python and runs with the caller's rights. If `filename` is a file, the
    modules that it imports from its own folder get the same stand-ins. `cores` is the LNC degree.
    """

    def __init__(self, source: str, filename: str = "<nki>", cores: int = 1) -> None:
        self.filename, self.cores = filename, cores
        self._sources: dict[str, str] = {}
        self._modules = dict(MODULES)
        with self._reporting(Location(filename, 1)):
            self._main = self._execute(ModuleType("nki_source"), source, filename)

    def run(self, function: str, /, *args: Any, **kwargs: Any) -> tuple[Any, Counts]:
        """Calls a kernel on arrays and numbers. Arrays that it stores to are updated in place."""
        inputs = _Inputs()
        with self._traced(function, inputs, args, kwargs) as (cores, result):
            with np.errstate(all="ignore"), blas.single_threaded():
                lnc.run(cores)
            inputs.write_back()
            return _mapped(_output, result), _total(cores)

    def trace(self, function: str, /, *args: Any, **kwargs: Any) -> Counts:
        """The size of the program and the memory that it takes, without touching any element."""
        with self._traced(function, _Inputs(), args, kwargs) as (cores, _):
            return _total(cores)

    @contextmanager
    def _traced(
        self, function: str, inputs: _Inputs, args: Any, kwargs: Any
    ) -> Iterator[tuple[list[Core], Any]]:
        """Gives each core with its program, and what the kernel returned for the first."""
        kernel: Any = vars(self._main).get(function)
        if not hasattr(kernel, "__code__"):
            raise EmulationError(f"there is no function {function}", Location(self.filename, 1))
        shared: list[Tensor] = []
        cores = [Core(number, self.cores, shared, self._sources) for number in range(self.cores)]
        token, results = RUNNING.set(cores[0]), []
        definition = Location(kernel.__code__.co_filename, kernel.__code__.co_firstlineno)
        try:
            with self._reporting(definition):
                args, kwargs = _mapped(inputs.add, args), _mapped(inputs.add, kwargs)
                for core in cores:
                    RUNNING.set(core)
                    results.append(kernel(*args, **kwargs))
                    _mapped(_output, results[-1])
                yield cores, results[0]
        finally:
            RUNNING.reset(token)

    def _execute(self, module: ModuleType, source: str, filename: str) -> ModuleType:
        self._sources[filename] = source
        vars(module)["__builtins__"] = vars(builtins) | {"__import__": self._import}
        exec(compile(source, filename, "exec", dont_inherit=True), vars(module))
        return module

    def _import(
        self,
        name: str,
        globals: Any = None,
        locals: Any = None,
        fromlist: Any = (),
        level: int = 0,
    ) -> ModuleType:
        package = name.partition(".")[0]
        main = Path(self.filename)
        sibling = main.parent / f"{name}.py"
        if name not in self._modules and main.is_file() and sibling.is_file():
            self._modules[name] = ModuleType(name)
            self._execute(self._modules[name], read_source(sibling), str(sibling))
        if name in self._modules:
            return self._modules[name if fromlist else package]
        if package in ("nki", "neuronxcc"):
            raise Violation(f"{name} is not simulated; import nki, nki.isa and nki.language")
        return builtins.__import__(name, globals, locals, fromlist, level)

    @contextmanager
    def _reporting(self, location: Location) -> Iterator[None]:
        """Reports any failure at the innermost line of the source, or else at `location`."""
        try:
            yield
        except Exception as error:
            prefix = ""
            if (core := RUNNING.get(None)) and (step := core.running):
                location = Location(*step.line) if step.line else location
                prefix = f"{step.name}: " if step.name else ""
            for frame, line in traceback.walk_tb(error.__traceback__):
                if frame.f_code.co_filename in self._sources:
                    location = Location(frame.f_code.co_filename, line)
            if isinstance(error, SyntaxError) and error.filename in self._sources:
                location = Location(error.filename, error.lineno or 1)
            if (source := self._sources.get(location.file)) is not None:
                lines = source.splitlines(keepends=True)
                linecache.cache[location.file] = (len(source), None, lines, location.file)
            if isinstance(error, Violation):
                raise EmulationError(f"{prefix}{error}", location) from None
            raise EmulationError(f"{type(error).__name__}: {error}", location) from error


def simulate(
    path_or_source: str | Path, function: str, /, *args: Any, **kwargs: Any
) -> tuple[Any, Counts]:
    """Runs one kernel of an NKI module, given as a path or as text of more than one line.

    As in NKI, it has one core unless `NEURON_LOGICAL_NC_CONFIG` is 2.
    """
    cores = 2 if os.environ.get("NEURON_LOGICAL_NC_CONFIG") == "2" else 1
    if isinstance(path_or_source, str) and "\n" in path_or_source:
        module = Module(path_or_source, cores=cores)
    else:
        module = Module(read_source(Path(path_or_source)), str(path_or_source), cores)
    return module.run(function, *args, **kwargs)


def _total(cores: list[Core]) -> Counts:
    each = [
        replace(core.counts, peak_sbuf_bytes=core.sbuf.peak, peak_psum_banks=core.psum.peak)
        for core in cores
    ]
    size = max(counts.program_size for counts in each)
    return replace(sum(each, Counts()), program_size=size, cores=tuple(each))


class _Inputs:
    """The arrays of a call, as tensors in HBM."""

    def __init__(self) -> None:
        self.copies: list[tuple[np.ndarray, Tensor]] = []

    def add(self, value: object) -> object:
        if isinstance(value, np.generic):
            return value.item()
        if not isinstance(value, np.ndarray):
            return value
        if value.dtype not in dtypes.OF_NUMPY:
            raise Violation(f"an argument is {value.dtype}, which is not a dtype of NKI")
        array = np.require(value, requirements=["C", "W"])
        allocation = Allocation(array.reshape(-1).view(np.uint8), MemoryRegion.shared_hbm)
        shape = array.shape or (1,)
        tensor = Tensor(allocation, dtypes.OF_NUMPY[value.dtype], shape, dense_steps(shape))
        if array is not value:
            self.copies.append((value, tensor))
        return tensor

    def write_back(self) -> None:
        for array, tensor in self.copies:
            if tensor.allocation.written:
                array[...] = tensor.data.reshape(array.shape)


def _output(value: object) -> object:
    if not isinstance(value, Tensor):
        return value
    if value.buffer is not MemoryRegion.shared_hbm:
        raise Violation(f"a kernel's outputs must be in shared_hbm, but it returns {value}")
    return value.data.astype(bool) if value.dtype is dtypes.bool_ else value.data


def _mapped(function: Callable[[object], object], value: Any) -> Any:
    if type(value) in (tuple, list):
        return type(value)(_mapped(function, item) for item in value)
    if type(value) is dict:
        return {key: _mapped(function, item) for key, item in value.items()}
    return function(value)
