"""Workgroups that share their loads by multicast, and the hazards that come with them."""

import dataclasses
import re

import pytest
import torch
from conftest import Place, places
from tensors import assert_equal, poisoned, whole

import lorawave as lw
from lorawave.codegen import abi
from lorawave.dsl.errors import EmulationError
from lorawave.runtime import emulated, launch
from lorawave.runtime.artifact import Artifact

M, N, K = lw.symbols("M N K")
TILES = [lw.WorkgroupConstraint(M, 128), lw.WorkgroupConstraint(N, 160), lw.TilingConstraint(K, 64)]
EMULATED = Place("sm_90a")


@pytest.fixture(params=dict.fromkeys([*places(), "sm_90a"]))
def place(request):
    with Place(request.param).active() as chosen:
        yield chosen


@lw.kernel(TILES)
def gemm(a: lw.Memory[M, K], b: lw.Memory[K, N], c: lw.Memory[M, N]):
    start = lw.Register[M, N](0.0)
    lw.write(lw.iterate(K, [start])(lambda acc: lw.mma(lw.read(a), lw.read(b), acc)), c)


def operands(place, m, n, k):
    """The second lies across the sum, in rows of 320 bytes, which TMA copies 64 at a time."""
    a, b = whole((m, k), lw.bf16, place), whole((k, n), lw.bf16, place)
    return a, b, poisoned((m, n), lw.f32, place)


def hopper_call(*sizes):
    given = operands(EMULATED, *sizes)
    return lw.compile(gemm, *given, target="sm_90a")._artifact, gemm._bind(given)[2]


@pytest.mark.parametrize(
    ("m", "n", "k", "cluster"),
    [(200, 168, 456, 2), (500, 8, 8, 2), (300, 96, 72, 1), (100, 488, 72, 1)],
)
def test_even_counts_of_tiles_go_in_pairs(monkeypatch, place, m, n, k, cluster):
    artifact, call = hopper_call(m, n, k)
    assert artifact.entries[0].cluster(call.sizes, 4) == cluster
    assert artifact.entries[0].cluster(call.sizes, 2) == 1  # They claim tiles.
    monkeypatch.setattr(emulated, "_PROCESSORS", 4)
    a, b, c = operands(place, m, n, k)
    gemm(a, b, c)
    assert_equal(c, a.float() @ b.float())


def test_pairs_without_a_counter_take_tiles_in_turn(monkeypatch):
    """As those of a saved file do."""
    monkeypatch.setattr(abi.Entry, "cluster", lambda *_: 2)
    artifact, call = hopper_call(500, 168, 72)
    launcher = emulated.LaneLauncher(artifact, artifact.entries[0])
    launch.run(launcher.prepare(call), call.tensors.values(), [])
    a, b, c = call.tensors.values()
    assert_equal(c, a.float() @ b.float())


@pytest.mark.full
def test_a_saved_file_keeps_its_pairs(tmp_path):
    lw.compile(gemm, *operands(EMULATED, 256, 96, 64), target="sm_90a").save(tmp_path / "a.vmfb")
    entries = Artifact.from_bytes((tmp_path / "a.vmfb").read_bytes(), "a").entries
    assert [x.paired for x in entries] == ["M", None]


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("m", [256, 8192, 8320])
def test_one_wave_and_many_in_a_graph(m):
    a, b, c = operands(Place("cuda"), m, 1000, 1096)
    gemm(a, b, c)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        gemm(a, b, c)
        gemm(a, b, c)
    for _ in range(3):
        a.copy_(whole(a.shape, a.dtype, Place("cuda")))
        graph.replay()
        assert_equal(c, a.float() @ b.float())


@pytest.mark.parametrize(
    ("pattern", "replacement", "message"),
    [
        (r'(?s)barrier.cluster[^"]*(".*barrier.cluster)', r"\1", "mbarrier was initialised|race"),
        (r'(?s)(barrier.cluster.wait.*)barrier.cluster.arr[^"]*', r"\1", "may end before wave"),
        (r"mapa.shared::cluster.u32 a, (\S+), \S+;", r"mov.b32 a, \1;", "race"),
        (r"(.multicast::cluster)(.*\]), \S+;", r"\1\2, 1;", "deadlock|race|bytes pending"),
        (r"(.multicast::cluster)(.*\]), \S+;", r"\1\2, 5;", "no workgroup of rank 2"),
    ],
    ids=["early start", "early end", "own releases", "one receiver", "a stranger"],
)
def test_the_emulator_catches(pattern, replacement, message):
    artifact, call = hopper_call(256, 96, 640)
    mlir, changes = re.subn(pattern, replacement, artifact.stages["mlir"])
    assert changes
    (entry,) = artifact.entries
    faulty = emulated.LaneLauncher(dataclasses.replace(artifact, stages={"mlir": mlir}), entry)
    with pytest.raises(EmulationError, match=message):
        launch.run(faulty.prepare(call), call.tensors.values(), [])
