"""The errors that lorawave raises, and how they find the author's line."""

from __future__ import annotations

import linecache
import sys
import traceback
from pathlib import Path
from types import FrameType
from typing import NamedTuple

import sympy
import torch

_PACKAGE = str(Path(__file__).parent.parent)
_LIBRARY = str(Path(_PACKAGE, "kernels"))
_COMMAND = str(Path(_PACKAGE, "cli"))
_TOOLS = tuple(f"{module.__path__[0]}/" for module in (sympy, torch))


class Location(NamedTuple):
    file: str
    line: int

    def __str__(self) -> str:
        return f"{self.file}:{self.line}"


def is_authored(file: str) -> bool:
    """Whether `file` can hold kernel source: it is the user's, or the library's own kernels."""
    if file.startswith(_PACKAGE + "/"):
        return file.startswith(_LIBRARY)
    if file.startswith((*_TOOLS, "<frozen")):
        return False
    return not file.endswith(
        ("/contextlib.py", "/functools.py", "/threading.py", "/futures/thread.py")
    )


def _generated(frame: FrameType) -> bool:
    """Whether this is the `__init__` that a dataclass makes for itself."""
    return (frame.f_code.co_filename, frame.f_code.co_name) == ("<string>", "__init__")


def author_frame() -> FrameType | None:
    """The innermost frame on the call stack that the compiler did not write."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and (not is_authored(frame.f_code.co_filename) or _generated(frame)):
        frame = None if frame.f_code.co_filename.startswith(_COMMAND) else frame.f_back
    return frame


def author_location() -> Location | None:
    frame = author_frame()
    return Location(frame.f_code.co_filename, frame.f_lineno) if frame else None


def raised_at(error: BaseException) -> Location | None:
    """The innermost line of an exception's traceback that the compiler did not write."""
    frames = [f for f in traceback.extract_tb(error.__traceback__) if is_authored(f.filename)]
    return Location(frames[-1].filename, frames[-1].lineno or 0) if frames else None


class KernelError(Exception):
    """A mistake in a kernel or in its use. The message opens with the line to look at."""

    def __init__(self, message: str, location: Location | None = None) -> None:
        super().__init__(message)
        self.message = message
        self.location = location or author_location()

    def __str__(self) -> str:
        if self.location is None:
            return self.message
        source = linecache.getline(*self.location).strip()
        return f"{self.location}: {self.message}" + (f"\n    {source}" if source else "")


class DefinitionError(KernelError, ValueError):
    """A kernel's signature or constraints are wrong."""


class AxisError(KernelError):
    """An op's operands have axes that do not fit it, or an axis is used where it does not exist."""


class DTypeError(KernelError, TypeError):
    """An op's operands have a kind or a dtype that it does not take."""


class TraceError(KernelError):
    """The kernel's Python code did something that cannot be traced."""


class ArgumentError(KernelError, ValueError, TypeError):
    """A call's arguments do not fit the kernel or the operator."""


class DerivativeError(KernelError, RuntimeError):
    """An operator was asked for a derivative that it does not have."""


class TargetError(KernelError, ValueError):
    """The target is unknown, or it cannot run the kernel."""


class ResourceError(TargetError):
    """The kernel's tiles or its grid do not fit the target."""


class ArtifactError(KernelError, ValueError):
    """A saved kernel cannot be loaded."""


class CompilerError(KernelError):
    """A stage of the compiler, or a tool that it calls, failed on a valid kernel."""


class EmulationError(KernelError):
    """Emitted code broke a rule of the emulated target."""
