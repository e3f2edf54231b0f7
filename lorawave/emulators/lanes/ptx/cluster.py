"""A cluster's size, its workgroups' addresses, and their barrier."""

from __future__ import annotations

import numpy as np

from lorawave.emulators.lanes.machine.shared import WINDOW
from lorawave.emulators.lanes.machine.team import Team
from lorawave.emulators.lanes.ptx.syntax import Statement
from lorawave.emulators.lanes.ptx.table import WORD, Form, instruction


@instruction(r"mov\.cluster_nctarank", since=90)
def _size(statement: Statement) -> Form:
    """The parser's name for a `mov` from that special register."""
    return Form(lambda team: np.int32(team.workgroup.launch.cluster_size), [], WORD)


@instruction(r"mapa\.shared::cluster\.u32", since=90)
def _map_address(statement: Statement) -> Form:
    return Form(lambda at, rank: at % WINDOW + rank * WINDOW, [WORD, WORD], WORD, pure=True)


@instruction(r"barrier\.cluster\.(arrive|wait)(?:\.relaxed|\.release|\.acquire)?", since=90)
def _barrier(statement: Statement, what: str) -> Form:
    def run(team: Team) -> object:
        return getattr(team.workgroup.cluster, what)(team)

    return Form(run, waits=what == "wait", per_warp_group=True)
