"""A workgroup's place in its cluster, its partners' addresses, and their barrier."""

from __future__ import annotations

import numpy as np

from lorawave.emulators.lanes.machine.shared import WINDOW
from lorawave.emulators.lanes.machine.team import Team
from lorawave.emulators.lanes.ptx.syntax import Statement
from lorawave.emulators.lanes.ptx.table import WORD, Form, instruction
from lorawave.emulators.lanes.values import Lanes


@instruction(r"mov\.(n?clusterid\.x|cluster_n?ctarank|cluster_n?ctaid\.[xy])", since=90)
def _special(statement: Statement, name: str) -> Form:
    """The parser's name for a `mov` from a special register."""

    def run(team: Team) -> Lanes:
        workgroup, launch = team.workgroup, team.workgroup.launch
        registers = {
            "clusterid.x": workgroup.number // launch.cluster_size,
            "nclusterid.x": launch.workgroups // launch.cluster_size,
            "cluster_ctarank": workgroup.rank,
            "cluster_nctarank": launch.cluster_size,
            "cluster_ctaid.x": workgroup.rank % launch.cluster[0],
            "cluster_ctaid.y": workgroup.rank // launch.cluster[0],
            "cluster_nctaid.x": launch.cluster[0],
            "cluster_nctaid.y": launch.cluster[1],
        }
        return np.int32(registers[name])

    return Form(run, [], WORD)


@instruction(r"mapa\.shared::cluster\.u32", since=90)
def _map_address(statement: Statement) -> Form:
    return Form(lambda at, rank: at % WINDOW + rank * WINDOW, [WORD, WORD], WORD, pure=True)


@instruction(r"barrier\.cluster\.(arrive|wait)(?:\.relaxed|\.release|\.acquire)?", since=90)
def _barrier(statement: Statement, what: str) -> Form:
    def run(team: Team) -> object:
        return getattr(team.workgroup.cluster, what)(team)

    return Form(run, waits=what == "wait", per_warp_group=True)
