"""What a patch did to each module, and the report that gathers it."""

from __future__ import annotations

import warnings
from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor, nn

from lorawave.compiled import emulation
from lorawave.dsl.errors import ArgumentError, KernelError, TargetError
from lorawave.integrations.verdicts import Case, Verdicts, reason_of, while_tracing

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


@dataclass(eq=False)
class Site:
    """A module's record. It lives on the module, so a copy of the model has its own.

    `foreseen` is the obstacle that `patch` saw. It is dropped if the first call does not meet it,
    as when a model is patched on the meta device. `met` are those that calls have met.
    """

    name: str = ""
    kind: str = ""
    strict: bool = False
    verdicts: Verdicts = field(default_factory=Verdicts)
    foreseen: str | None = None
    met: list[str] = field(default_factory=list)
    calls: int = 0

    @property
    def reason(self) -> str:
        return "; ".join([self.foreseen] if self.foreseen else self.met)

    def attempt(
        self, case: Case, call: Callable[[], Tensor], x: Tensor | None = None
    ) -> Tensor | None:
        """What the operator in `call` gives, or None if the module must run its own code.

        From `x`, a LoRA layer's input, the model's other calls are guessed.
        """
        compiling, verdicts = torch.compiler.is_compiling(), self.verdicts
        try:
            if compiling:
                result = verdicts.on(case[1]) or while_tracing(case) or call()
            else:
                key = case, emulation.target, torch.is_grad_enabled()
                known = verdicts.get(key, "")
                result = verdicts.first(key, case[1], call, x) if known == "" else known or call()
        except (ArgumentError, TargetError) as error:  # About this call's own sizes or tensors.
            result = reason_of(error)
        if isinstance(result, str):
            self.decline(result)
            return None
        if self.foreseen:
            self.foreseen = None
        if not compiling:  # A changing number would recompile every call.
            self.calls += 1
        return result

    def decline(self, reason: str) -> None:
        """Notes that this call runs the module's own code."""
        if self.strict:
            raise PatchError(f"'{self.name}' cannot be fused: {reason}. The patch is strict.")
        if reason not in self.met:
            if reason != self.foreseen and not torch.compiler.is_compiling():
                warnings.warn(f"lorawave left {self.kind} unfused: {reason}.", stacklevel=1)
            self.met.append(reason)
            self.foreseen = None


class Report:
    """What `patch` fused, what it did not, and why. It follows the model's later calls too."""

    def __init__(self, sites: Iterable[Site]) -> None:
        self._sites = {site.name: site for site in sites}  # A later patch may rename them.
        self._earlier = {name: site.calls for name, site in self._sites.items()}

    @property
    def fused(self) -> list[str]:
        """The names of the modules that have met no obstacle."""
        return [name for name, site in self._sites.items() if not site.reason]

    @property
    def unfused(self) -> dict[str, str]:
        """Why each other module runs its own code, or did so in some call."""
        return {name: site.reason for name, site in self._sites.items() if site.reason}

    @property
    def calls(self) -> dict[str, int]:
        """Each module's fused calls so far, leaving out those under `torch.compile`."""
        return {name: site.calls - self._earlier[name] for name, site in self._sites.items()}

    def __repr__(self) -> str:
        if not self._sites:
            return "lorawave found no LoRA layer, attention or LoRA quantiser to fuse."
        groups, counts = defaultdict(list), self.calls
        for name, site in self._sites.items():
            groups[site.reason, site.kind].append(name)
        lines = [f"lorawave fused {len(self.fused)} of {len(self._sites)} modules."]
        for (reason, kind), names in sorted(groups.items()):
            line = f"  {'not fused' if reason else 'fused':9} {len(names):5} x {kind}"
            line += f": {reason}" if reason else ""
            calls = sum(counts[name] for name in names)
            lines.append(line + (f" ({calls} fused calls)" if calls else ""))
            if reason:
                more = f" and {len(names) - 2} more" if len(names) > 2 else ""
                lines.append(" " * 20 + ", ".join(names[:2]) + more)
        return "\n".join(lines)
