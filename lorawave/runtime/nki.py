"""Runs an NKI module, in the simulator or on a Neuron device, and saves and loads it.

A saved file is the module itself. Comments at its end hold what `lw.load` needs: a manifest in
JSON, and the SHA-256 of all that comes before it.
"""

from __future__ import annotations

import codecs
import contextlib
import ctypes
import dataclasses
import functools
import hashlib
import io
import json
import linecache
import textwrap
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

from lorawave.codegen.nki.primitives import LONGEST
from lorawave.dsl.errors import ArgumentError, ArtifactError, ResourceError, TargetError
from lorawave.dsl.graph import SMALL
from lorawave.runtime import neuron
from lorawave.runtime.binding import Call, Interface
from lorawave.runtime.files import check_version, reading
from lorawave.runtime.launch import Launch
from lorawave.runtime.overlap import copy_back

if TYPE_CHECKING:
    from lorawave.emulators.nki import Counts

FORMAT_VERSION = 2
_HEADING, _DIGEST = "\n\n# lorawave's manifest, for lw.load:\n", "# sha256 "

_tallies: list[list[tuple[str, Counts]]] = []


@contextlib.contextmanager
def counting() -> Iterator[list[tuple[str, Counts]]]:
    """Gives a list that gets the name and the costs of each kernel that the simulator runs."""
    _tallies.append([])
    try:
        yield _tallies[-1]
    finally:
        _tallies.pop()


@dataclasses.dataclass(frozen=True)
class NkiModule:
    """A module's source, and how to call it. It is also its own launcher.

    `parameters` are the run-time arguments in order, and `orders` has each memory's dimensions as
    the function takes them. `sizes` and `wide` are as in `Specialization`, and `extra` is as
    in `Artifact`. `cores` is how many can share its work: format 1 knew only one.
    """

    source: str
    function: str
    target: str
    interface: Interface
    parameters: list[str]
    orders: dict[str, list[int]]
    sizes: dict[str, int]
    wide: list[str]
    extra: dict[str, Any]
    cores: int = 2

    def to_bytes(self) -> bytes:
        manifest = {"format": FORMAT_VERSION} | dataclasses.asdict(self)
        del manifest["source"]
        text = json.dumps(manifest, separators=(",", ":")).replace(" ", "\\u0020")
        lines = textwrap.wrap(text, 96, break_on_hyphens=False)
        body = self.source + _HEADING + "".join(f"#: {line}\n" for line in lines)
        return f"{body}{_DIGEST}{_digest(body)}\n".encode()

    @staticmethod
    def is_saved(data: bytes) -> bool:
        return (
            data.removeprefix(codecs.BOM_UTF8).startswith(b'"""')
            and _HEADING.strip().encode() in data
        )

    @classmethod
    def from_bytes(cls, data: bytes, origin: str) -> NkiModule:
        """It is source, so an editor or git may have changed its line ends."""
        text = io.TextIOWrapper(io.BytesIO(data), "utf-8-sig", errors="replace").read()
        body, _, digest = text.rpartition(_DIGEST)
        if digest.strip() != _digest(body):
            raise ArtifactError(
                f"{origin} was edited or damaged: its checksum does not match. Save it again, or "
                "import it as the NKI module that it is."
            )
        source, _, comments = body.rpartition(_HEADING)
        with reading(origin):
            manifest = json.loads("".join(line[3:] for line in comments.splitlines()))
            check_version(origin, manifest.pop("format"), FORMAT_VERSION)
            manifest.setdefault("cores", 1)
            return cls(source, **manifest | {"interface": Interface(**manifest["interface"])})

    def prepare(self, call: Call) -> Launch:
        for name, value in (call.sizes | call.scalars).items():
            if isinstance(value, int) and abs(value) >= SMALL and name not in self.wide:
                raise ArgumentError(
                    f"'{self.interface.name}' was compiled for {name} below {SMALL}, but it is "
                    f"{value}. Compile it with an example that is as large."
                )
        for axis, size in call.sizes.items():
            if size > LONGEST:
                raise ResourceError(
                    f"'{self.interface.name}' got {size} elements along {axis}, but the limit on "
                    f"{self.target} is {LONGEST}."
                )
        run = self.simulate if call.device.type == "cpu" else self._on_device
        outputs = [name for name in self.interface.memories if name in self.interface.written]

        def launch(tensors: Sequence[Tensor], at: Sequence[int], scalars: Sequence[Any]) -> None:
            views = {
                name: tensor.detach().permute(self.orders[name])
                for name, tensor in zip(self.interface.memories, tensors)
            }
            values: dict[str, Any] = {name: _packed(view) for name, view in views.items()}
            for (name, kind), x in zip(self.interface.scalars.items(), scalars):
                values[name] = (ctypes.c_float(x) if kind == "f32" else ctypes.c_int64(x)).value
            store = copy_back({name: views[name] for name in outputs})
            results = run(*(values[name] for name in self.parameters))
            for name, result in zip(outputs, [results] if len(outputs) == 1 else results):
                if (view := views[name]).numel():
                    store(name, result.view(view.dtype).reshape(view.shape))

        return launch

    def trace(self, call: Call) -> Counts:
        """The program's size and memory for a call, whose tensors are not touched."""
        from lorawave.emulators.nki import Module

        values: dict[str, Any] = dict(call.scalars)
        for name, x in call.tensors.items():
            like = _packed(x.detach().to("meta").permute(self.orders[name]))
            values[name] = to_numpy(torch.empty_like(like, device="cpu"))
        loaded = Module(self.source, f"<nki {self.function}>", min(self.cores, neuron.cores()))
        return loaded.trace(self.function, *(values[name] for name in self.parameters))

    def simulate(self, *arguments: Any) -> Any:
        """Takes and gives CPU tensors."""
        arrays = (to_numpy(x) if isinstance(x, Tensor) else x for x in arguments)
        results = self._simulator(*arrays)
        return tuple(map(to_torch, results)) if isinstance(results, tuple) else to_torch(results)

    @functools.cached_property
    def _simulator(self) -> Callable[..., Any]:
        return simulator(self)

    @functools.cached_property
    def _on_device(self) -> Callable[..., Any]:
        if self.cores < neuron.cores() and "keep_values=True" in self.source:
            raise TargetError(
                f"'{self.interface.name}' was saved for one core, and two would race on its "
                f"results. Save it again, or set {neuron.CORES_VARIABLE}=1."
            )
        return neuron.on_all_cores(imported(self))


def simulator(module: NkiModule) -> Callable[..., Any]:
    """The kernel as a function of NumPy arrays, in lorawave's simulator."""
    from lorawave.emulators.nki import Module

    loaded = Module(module.source, f"<nki {module.function}>")

    def run(*arguments: Any) -> Any:
        loaded.cores = min(module.cores, neuron.cores())
        results, counts = loaded.run(module.function, *arguments)
        for tally in _tallies:
            tally.append((module.interface.name, counts))
        return results

    return run


def imported(module: NkiModule) -> Callable[..., Any]:
    """The kernel, with AWS's own `nki` package. This has met only a mock of it."""
    file, source = f"<nki {module.function} {_digest(module.source)[:12]}>", module.source
    linecache.cache[file] = (len(source), None, source.splitlines(keepends=True), file)
    scope: dict[str, Any] = {"__name__": module.function}
    try:
        exec(compile(source, file, "exec", dont_inherit=True), scope)
    except ImportError as error:
        raise TargetError(
            f"Running on a Neuron device needs AWS's nki package, 0.8.0 or later: {error}"
        ) from None
    return scope[module.function]


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()


def _packed(tensor: Tensor) -> Tensor:
    """As NKI takes it: contiguous, with a dimension, and in a dtype that NKI has."""
    flat = tensor.contiguous().reshape(-1)
    flat = flat if flat.stride() == (1,) else flat.as_strided([flat.numel()], [1])
    if tensor.dtype == torch.int64:
        return flat.view(torch.int32).view(*tensor.shape, 2)
    flat = flat.view(torch.uint8) if tensor.dtype == torch.bool else flat
    return flat.view(tensor.shape or (1,))


_BEYOND_NUMPY = {"bfloat16": torch.int16, "float8_e5m2": torch.int8}  # With a dtype for the bits.


def to_numpy(tensor: Tensor) -> np.ndarray:
    if (name := str(tensor.dtype).removeprefix("torch.")) not in _BEYOND_NUMPY:
        return tensor.numpy()
    import ml_dtypes

    return tensor.view(_BEYOND_NUMPY[name]).numpy().view(getattr(ml_dtypes, name))


def to_torch(array: np.ndarray) -> Tensor:
    if array.dtype.name not in _BEYOND_NUMPY:
        return torch.from_numpy(array)
    return torch.from_numpy(array.view(f"i{array.itemsize}")).view(getattr(torch, array.dtype.name))
