"""What a patch did to each module, and the report that gathers it."""

from __future__ import annotations

import warnings
from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import nn

from lorawave.dsl.errors import KernelError

SITE = "_lorawave"  # The attribute under which a patched module keeps its `Site`.


class PatchError(KernelError, ValueError):
    """A strict patch met something that it cannot fuse."""


class Candidate(NamedTuple):
    """A module that an integration recognises. Without `install`, it is left untouched.

    With both `install` and `obstacle`, it runs its own code for as long as the obstacle lasts.
    """

    name: str
    module: nn.Module
    kind: str
    obstacle: str | None
    install: Callable[[], None] | None = None


@dataclass
class Site:
    """A patched module's record. It lives on the module, so a copy of the model has its own."""

    name: str
    kind: str
    strict: bool
    reasons: list[str] = field(default_factory=list)
    calls: int = 0

    def count(self) -> None:
        if not torch.compiler.is_compiling():  # A changing number would recompile every call.
            self.calls += 1

    def decline(self, reason: str) -> None:
        """Notes that this call runs the module's own code."""
        if self.strict:
            raise PatchError(f"'{self.name}' cannot be fused: {reason}. The patch is strict.")
        if reason not in self.reasons:
            self.reasons.append(reason)
            if not torch.compiler.is_compiling():
                warnings.warn(f"lorawave left {self.kind} unfused: {reason}.", stacklevel=1)


class Report:
    """What `patch` fused, what it did not, and why. It follows the model's later calls too."""

    def __init__(self, sites: Iterable[Site]) -> None:
        self._sites = list(sites)

    @property
    def fused(self) -> list[str]:
        """The names of the modules that have met no obstacle."""
        return [site.name for site in self._sites if not site.reasons]

    @property
    def unfused(self) -> dict[str, str]:
        """Why each other module runs its own code, or did so in some call."""
        return {site.name: "; ".join(site.reasons) for site in self._sites if site.reasons}

    @property
    def calls(self) -> dict[str, int]:
        """Each module's fused calls so far, leaving out those under `torch.compile`."""
        return {site.name: site.calls for site in self._sites}

    def __repr__(self) -> str:
        if not self._sites:
            return "lorawave found no LoRA layer, attention or LoRA quantiser to fuse."
        groups = defaultdict(list)
        for site in self._sites:
            groups["; ".join(site.reasons), site.kind].append(site)
        lines = [f"lorawave fused {len(self.fused)} of {len(self._sites)} modules."]
        for (reason, kind), sites in sorted(groups.items()):
            line = f"  {'not fused' if reason else 'fused':9} {len(sites):5} x {kind}"
            line += f": {reason}" if reason else ""
            calls = sum(site.calls for site in sites)
            lines.append(line + (f" ({calls} fused calls)" if calls else ""))
            if reason:
                more = f" and {len(sites) - 2} more" if len(sites) > 2 else ""
                lines.append(" " * 20 + ", ".join(site.name for site in sites[:2]) + more)
        return "\n".join(lines)
