"""Ranks compare their calls before they exchange tensors, so that a mistake cannot hang them."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from lorawave.dsl.errors import ArgumentError
from lorawave.ops.arguments import invalid

Group = dist.ProcessGroup | None


def place(group: Group) -> tuple[int, int]:
    """This process's rank in the group, and the number of ranks."""
    if not dist.is_initialized():
        raise invalid("group", "does not exist. Call torch.distributed.init_process_group first")
    if (rank := dist.get_rank(group)) < 0:
        raise invalid("group", "does not include this process")
    return rank, dist.get_world_size(group)


@contextlib.contextmanager
def agreement(group: Group) -> Iterator[dict[str, Any]]:
    """Gives a dict to fill by name. Every rank raises if the dicts differ, or if one body raises.

    Tensors agree if their shapes, dtypes and need of a gradient do. The body must not communicate.
    """
    claims: dict[str, Any] = {}
    reports: list[Any] = [None] * place(group)[1]
    try:
        yield claims
    except Exception as error:
        dist.all_gather_object(reports, getattr(error, "message", repr(error)), group)
        raise
    dist.all_gather_object(reports, {name: _described(x) for name, x in claims.items()}, group)
    for rank, report in enumerate(reports):
        if isinstance(report, str):
            raise ArgumentError(f"Rank {rank} refused its arguments: {report}")
    for rank, report in enumerate(reports):
        for name, first in reports[0].items():
            if report.get(name) != first:
                raise ArgumentError(
                    f"The ranks disagree on '{name}': rank 0 has {first}, "
                    f"but rank {rank} has {report.get(name, 'none')}."
                )


def _described(value: Any) -> str:
    if not isinstance(value, Tensor):
        return repr(value)
    trained = " with a gradient" if value.requires_grad and torch.is_grad_enabled() else ""
    return f"{value.dtype} {list(value.shape)} on {value.device.type}{trained}"
