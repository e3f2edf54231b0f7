"""Calling a Neuron device, with mocks of AWS's packages and of its driver's files.

torch's own `lazy` device stands in for torch-xla, which is built on the same machinery.
"""

import dataclasses
import inspect
import os
import sys
from pathlib import Path
from types import SimpleNamespace
from typing import NamedTuple

import pytest
import torch
import torch._lazy.ts_backend

import lorawave as lw
from lorawave import check, ops
from lorawave.dsl.errors import ResourceError, TargetError
from lorawave.emulators.nki import Module
from lorawave.integrations import verdicts
from lorawave.runtime import launch, neuron, nki

M, N, R = lw.symbols("M N R")


class Device(NamedTuple):
    type: str


class Jitted:
    """As the result of `nki.jit`, but the simulator does the work."""

    def __init__(self, function, calls, cores=None):
        self.function, self.calls, self.cores = function, calls, cores

    def __getitem__(self, cores):
        return Jitted(self.function, self.calls, cores)

    def __call__(self, *arguments):
        cores = self.cores or int(os.environ.get(neuron.CORES_VARIABLE, 1))
        self.calls.append(cores)
        source = "".join(inspect.findsource(self.function)[0])
        (device,) = {x.device for x in arguments if isinstance(x, torch.Tensor)}
        arrays = [nki.to_numpy(x.cpu()) if isinstance(x, torch.Tensor) else x for x in arguments]
        results, _ = Module(source, cores=cores).run(self.function.__name__, *arrays)
        if not isinstance(results, tuple):
            return nki.to_torch(results).to(device)
        return tuple(nki.to_torch(x).to(device) for x in results)


@pytest.fixture
def machine(monkeypatch, tmp_path):
    """A Trn2 instance. `calls` gets the number of cores of each launch."""
    state = SimpleNamespace(calls=[], xla="NEURON")
    state.file = tmp_path / "neuron4/info/architecture/instance_type"
    state.file.parent.mkdir(parents=True)
    state.file.write_text("Trn2\n")
    monkeypatch.setattr(neuron, "DRIVER", tmp_path)
    for variable in (neuron.CORES_VARIABLE, neuron.TARGET_VARIABLE, "NEURON_CC_FLAGS"):
        monkeypatch.delenv(variable, raising=False)
    parts = {name: SimpleNamespace() for name in ("isa", "language", "lnc")}
    modules = {f"nki.{name}": part for name, part in parts.items()} | {
        "nki": SimpleNamespace(jit=lambda function: Jitted(function, state.calls), **parts),
        "torch_xla": SimpleNamespace(runtime=SimpleNamespace(device_type=lambda: state.xla)),
    }
    for name, module in modules.items():
        monkeypatch.setitem(sys.modules, name, module)
    launch.target_of.cache_clear()
    yield state
    launch.target_of.cache_clear()


@pytest.fixture(scope="session")
def _lazy_backend():
    torch._lazy.ts_backend.init()


@pytest.fixture
def lazy(machine, monkeypatch, _lazy_backend):
    monkeypatch.setattr(neuron, "LAZY", "lazy")
    return torch.device("lazy", 0)


@pytest.mark.parametrize("kind", ["neuron", "xla"])
def test_the_driver_names_the_generation(machine, kind):
    assert launch.target_of(Device(kind)) == "trn2"


@pytest.mark.parametrize(
    ("driver", "variable", "message"),
    [
        ("Trn1", "", "is trn1, but lorawave needs trn2"),
        ("Inf2", "", "is inf2"),
        ("Trn3", "", "is trn3"),
        ("Trn2", "gen4", "is trn3"),
        ("", "", "Set NEURON_PLATFORM_TARGET_OVERRIDE"),
    ],
)
def test_other_generations_are_refused_and_reported(
    machine, monkeypatch, driver, variable, message
):
    machine.file.write_text(driver) if driver else machine.file.unlink()
    monkeypatch.setenv(neuron.TARGET_VARIABLE, variable)
    with pytest.raises(TargetError, match=message):
        launch.target_of(Device("neuron"))
    assert message in verdicts._against(Device("neuron"), light=False)


def test_nkis_variable_overrides_the_driver(machine, monkeypatch):
    machine.file.unlink()
    monkeypatch.setenv(neuron.TARGET_VARIABLE, "gen3")
    assert launch.target_of(Device("neuron")) == "trn2"


def test_a_tpu_is_refused(machine):
    machine.xla = "TPU"
    with pytest.raises(TargetError, match="not on TPU"):
        launch.target_of(Device("xla"))


def histogram():
    @lw.kernel([lw.WorkgroupConstraint(M, 4)])
    def count(x: lw.Memory[M, N], ids: lw.Memory[M], sums: lw.Memory[R]):
        lw.atomic_add(lw.sum(lw.read(x), N), sums, {R: lw.read(ids)})

    return count


@pytest.mark.parametrize(
    ("variables", "cores"),
    [
        ({}, 2),
        ({"NEURON_LOGICAL_NC_CONFIG": "1"}, 1),
        ({"NEURON_LOGICAL_NC_CONFIG": "2", "NEURON_CC_FLAGS": "-O1 --lnc=2"}, 2),
        ({"NEURON_CC_FLAGS": "--logical-nc-config 1"}, 1),
    ],
    ids=str,
)
def test_a_kernel_has_as_many_cores_as_awss_compiler(machine, lazy, monkeypatch, variables, cores):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    x, ids, sums = torch.randint(9, (3, 19)).float(), torch.randint(5, (19,)), torch.ones(2, 5)
    there = sums.to(lazy)
    histogram()(x.to(lazy).T, ids.to(lazy), there[1])
    sums[1].index_add_(0, ids, x.sum(0))
    assert torch.equal(there.cpu(), sums) and machine.calls == [cores]


def test_settings_that_disagree_are_refused(machine, monkeypatch):
    monkeypatch.setenv(neuron.CORES_VARIABLE, "2")
    monkeypatch.setenv("NEURON_CC_FLAGS", "--lnc=1")
    with pytest.raises(TargetError, match="ask for 1 and 2"):
        neuron.cores()


def test_an_older_nki_is_named(lazy, monkeypatch):
    monkeypatch.setitem(sys.modules, "nki.lnc", None)
    with pytest.raises(TargetError, match=r"0\.8\.0 or later"):
        histogram()(torch.ones(2, 2, device=lazy), *vectors(lazy))


def vectors(device):
    return torch.zeros(2, dtype=torch.int32).to(device), torch.zeros(2).to(device)


@pytest.mark.parametrize(
    "case",
    [
        pytest.param(case, id=case.name, marks=() if "rank 3" in case.name else pytest.mark.full)
        for case in check.cases()
        if "QKV" not in case.name  # The lazy device cannot write through the views of `split`.
    ],
)
def test_operators_take_lazy_tensors(machine, lazy, case):
    def call(library, **tensors):
        if library is not ops:
            return case.call(library, **tensors)
        found = case.call(ops, **{name: x.to(lazy) for name, x in tensors.items()})
        return tuple(x.cpu() for x in found) if isinstance(found, tuple) else found.cpu()

    moved = check.Case(case.name, case.inputs, call, case.frozen, case.deterministic)
    assert [row for row in check.run(moved, "cpu") if not row.passed] == []
    assert set(machine.calls) == {2}


def test_an_axis_beyond_the_devices_registers_is_refused():
    x, ids = torch.zeros(1, 1).expand(1 << 29, 2), torch.zeros(1).long().expand(1 << 29)
    with lw.emulate("trn2"), pytest.raises(ResourceError, match="536870912 elements along M"):
        histogram()(x, ids, torch.zeros(3))


@pytest.fixture
def released():
    if "LORAWAVE_VENDOR_DATA" not in os.environ:
        pytest.skip("LORAWAVE_VENDOR_DATA is not set")
    return Path(os.environ["LORAWAVE_VENDOR_DATA"], "released/gemm_trn2.py")


def test_a_module_of_format_1_runs(machine, lazy, released):
    a, b = torch.randint(5, (130, 140)).float(), torch.randint(5, (9, 140)).float()
    with lw.emulate("trn2"):
        lw.load(released)(a, b, c := torch.empty(130, 9), 2.0)
    lw.load(released)(a.to(lazy), b.to(lazy), there := torch.empty(130, 9, device=lazy), 2.0)
    assert torch.equal(c, 2 * a @ b.T) and torch.equal(there.cpu(), c) and machine.calls == [2]


def test_a_module_of_format_1_that_two_cores_would_race_on_is_refused(lazy, tmp_path):
    lw.compile(histogram(), torch.ones(2, 2), *vectors("cpu"), target="trn2").save(tmp_path / "m")
    module = nki.NkiModule.from_bytes((tmp_path / "m").read_bytes(), "")
    (tmp_path / "m").write_bytes(dataclasses.replace(module, cores=1).to_bytes())
    with pytest.raises(TargetError, match="saved for one core"):
        lw.load(tmp_path / "m")(torch.ones(2, 2, device=lazy), *vectors(lazy))
