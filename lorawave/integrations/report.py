"""What a patch did to each module, and the report that gathers it."""

from __future__ import annotations

import warnings
from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import nn

from lorawave.compiled import emulation
from lorawave.dsl.errors import ArgumentError, KernelError, TargetError
from lorawave.integrations.verdicts import Case, Verdicts, reason_of, while_tracing

SITE = "_lorawave"  # The attribute under which a patched module keeps its `Site`.
LAYER = "layer"  # The kind of a whole layer, whose modules have sites too.
LOSS = "loss"  # The kind of a model's head.
NORM = "norm"  # The kind of the norm after a stack of layers.
EXPERTS = "experts"  # The kind of a mixture's experts. Their adapters are LoRA layers.
QUANTISER = "NNCF quantiser"
LIGHT = NORM, QUANTISER  # The kinds without large products.
# Each has a report of its own, and is never strict.
APART = {
    LAYER: "layers whole",
    EXPERTS: "sets of experts",
    NORM: "final norms",
    LOSS: "heads with their loss",
}


class PatchError(KernelError, ValueError):
    """A strict patch met something that it cannot fuse."""


class Candidate(NamedTuple):
    """A module that an integration recognises. Without `install`, it is left untouched.

    With both `install` and `obstacle`, it runs its own code for as long as the obstacle lasts.
    `install` may give an obstacle that shows only once the earlier candidates are installed.
    """

    name: str
    module: nn.Module
    kind: str
    obstacle: str | None
    install: Callable[[], str | None] | None = None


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
        self,
        case: Case,
        call: Callable[[], Any],
        x: Any = None,
        first: Callable[[], Any] | None = None,
    ) -> Any:
        """What the operator in `call` gives, or None if the module must run its own code.

        From `x`, a LoRA layer's input or a layer and its `Call`, the other calls are guessed.
        `first` stands in for `call` while the case is new.
        """
        compiling, verdicts, light = (
            torch.compiler.is_compiling(),
            self.verdicts,
            self.kind in LIGHT,
        )
        try:
            if compiling:
                result = verdicts.on(case[1], light) or while_tracing(case) or call()
            else:
                key = case, emulation.target, torch.is_grad_enabled()
                if (known := verdicts.get(key, "")) == "":
                    result = verdicts.on(case[1], light) or verdicts.first(
                        key, case[1], first or call, x
                    )
                else:
                    result = known or call()
        except (ArgumentError, TargetError) as error:  # About this call's own sizes or tensors.
            result = reason_of(error)
        if isinstance(result, str):
            self.decline(result)
            return None
        self.count()
        return result

    def count(self) -> None:
        """Notes a fused call."""
        if self.foreseen:
            self.foreseen = None
        if not torch.compiler.is_compiling():  # A changing number would recompile every call.
            self.calls += 1

    def decline(self, reason: str) -> None:
        """Notes that this call runs the module's own code."""
        if self.strict:
            raise PatchError(f"'{self.name}' cannot be fused: {reason}. The patch is strict.")
        if reason not in self.met:
            quiet = reason == self.foreseen or self.kind in (NORM, LOSS)
            if not quiet and not torch.compiler.is_compiling():
                what = "a layer to its modules" if self.kind == LAYER else f"{self.kind} unfused"
                warnings.warn(f"lorawave left {what}: {reason}.", stacklevel=1)
            self.met.append(reason)
            self.foreseen = None


class Report:
    """What `patch` fused, what it did not, and why. It follows the model's later calls too.

    It speaks of modules. `layers` is a report of the same kind on the layers that hold them,
    `norms` one on the norm after each stack of those, `experts` one on each mixture's experts, and
    `loss` one on the model's head.
    """

    def __init__(
        self, sites: Iterable[Site], late: dict[str, Site] | None = None, kind: str | None = None
    ) -> None:
        self._all, self._late, self._kind = list(sites), {} if late is None else late, kind
        own = (x for x in self._all if (x.kind == kind if kind else x.kind not in APART))
        self._first = {site.name: site for site in own}  # A later patch may rename them.
        self._earlier = {name: site.calls for name, site in self._first.items()}
        self.layers: Report = self if kind else Report(self._all, kind=LAYER)
        self.norms: Report = self if kind else Report(self._all, kind=NORM)
        self.experts: Report = self if kind else Report(self._all, kind=EXPERTS)
        self.loss: Report = self if kind else Report(self._all, kind=LOSS)

    @property
    def _sites(self) -> dict[str, Site]:
        return self._first | self._late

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
        return {name: x.calls - self._earlier.get(name, 0) for name, x in self._sites.items()}

    def __repr__(self) -> str:
        if self._kind:
            return self._table(APART[self._kind])
        nothing = "lorawave found no LoRA layer, attention or LoRA quantiser to fuse."
        parts = self.layers, self.experts, self.norms, self.loss
        apart = (str(report) for report in parts if report._sites)
        return "\n".join([self._table("modules") if self._sites else nothing, *apart])

    def _table(self, what: str) -> str:
        groups, counts = defaultdict(list), self.calls
        for name, site in self._sites.items():
            groups[site.reason, site.kind].append(name)
        lines = [f"lorawave fused {len(self.fused)} of {len(self._sites)} {what}."]
        for (reason, kind), names in sorted(groups.items()):
            line = f"  {'not fused' if reason else 'fused':9} {len(names):5} x {kind}"
            line += f": {reason}" if reason else ""
            calls = sum(counts[name] for name in names)
            lines.append(line + (f" ({calls} fused calls)" if calls else ""))
            if reason:
                more = f" and {len(names) - 2} more" if len(names) > 2 else ""
                lines.append(" " * 20 + ", ".join(names[:2]) + more)
        return "\n".join(lines)
