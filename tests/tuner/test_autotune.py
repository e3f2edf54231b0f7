"""The autotuner, its file and its hints. A fake clock decides races, so no test depends on time."""

import json
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch

import lorawave as lw
from lorawave.dsl.errors import ArgumentError, ArtifactError, DefinitionError, TargetError
from lorawave.kernels.quantize import quantize
from lorawave.runtime import tuning
from lorawave.runtime.binding import specialize
from lorawave.tuner import timing
from lorawave.tuner.sandbox import Sandbox
from lorawave.tuner.search import Search
from lorawave.tuner.space import Neighbourhood

M, N, K, BLOCK = lw.symbols("M N K BLOCK")
DEVICES = ["cpu", *(["cuda"] if torch.cuda.is_available() else [])]
HEAD = {"format": "lorawave-tuning", "version": 1}


@lw.kernel([lw.WorkgroupConstraint(M, BLOCK)])
def total(x: lw.Memory[M], out: lw.Memory[()]):
    lw.atomic_add(lw.sum(lw.read(x), M), out)


@lw.kernel([lw.WorkgroupConstraint(M)])
def add(x: lw.Memory[M, N], y: lw.Memory[M, N] | None, out: lw.Memory[M, N]):
    lw.write(lw.read(x) + (1 if y is None else lw.read(y)), out)


@lw.kernel([lw.WorkgroupConstraint(M), lw.WorkgroupConstraint(N), lw.TilingConstraint(K)])
def gemm(a: lw.Memory[M, K], b: lw.Memory[N, K], c: lw.Memory[M, N]):
    @lw.iterate(K, init_args=[lw.Register[M, N, lw.f32](0.0)])
    def product(acc):
        return lw.mma(lw.read(a), lw.read(b), acc)

    lw.write(product, c)


@pytest.fixture
def clock(monkeypatch):
    """Sets the time of a launch as a function of its tile of M, which is None if untuned."""

    def install(seconds):
        def compare(self, runs):
            self.sample(runs)
            return [seconds(run.func._tunings[-1].tiles.get("M")) for run in runs]

        monkeypatch.setattr(timing.Timer, "compare", compare)

    return install


def chosen(kernel, *args, target="cpu"):
    program, _, call = kernel._bind(args)
    return kernel._with_tunings(program, target, call.sizes).division


def written(path, *entries):
    path.write_text(json.dumps(HEAD | {"entries": entries}))
    return path


def operands(m, n, k, device="cpu"):
    a, b = (torch.randint(-2, 3, (rows, k), device=device).bfloat16() for rows in (m, n))
    return a, b, torch.zeros(m, n, device=device)


# The search


@pytest.mark.parametrize("device", DEVICES)
def test_an_atomic_sum_is_right_on_the_first_call(device):
    x, out = torch.ones(120, device=device), torch.zeros((), device=device)
    tuned = lw.autotune(total, x, out=out, space={BLOCK: [16, 32, 64]})
    assert (out.item(), out._version) == (0, 0)
    tuned(x, out)
    assert out.item() == 120


def test_the_search_climbs_to_the_fastest_and_stores_it(clock, tmp_path):
    clock({None: 4.0, 128: 4.0, 64: 3.0, 32: 1.0, 16: 2.0}.get)
    args, file = (torch.ones(120), torch.zeros(())), tmp_path / "tuning.json"
    for kernel in (lw.autotune(total, *args, file=file), total.tuned(file)):
        assert chosen(kernel, *args).tile_sizes == {"M": 32}
        assert chosen(kernel, *args, target="sm_80").tile_sizes == {"M": BLOCK}
    (entry,) = tuning.read(file)
    assert entry.key == ("total", "cpu", {"x": "f32", "out": "f32"}, {})

    clock({None: 1.0, 128: 0.99, 64: 0.98}.get)  # A gain within the noise does not count.
    lw.autotune(total.tuned(file), *args, file=file)
    assert [entry.tiles for entry in tuning.read(file)] == [{}]


def test_trials_limit_the_search_and_fixed_tiles_stay(clock):
    clock(lambda tile: tile or 200)
    args = torch.ones(120), torch.zeros(())
    for kernel, limit, tile, count in [(total, 3, 64, 3), (total.tuned({M: 16}), 9, 16, 1)]:
        search = Search(kernel, args)
        assert chosen(search.run(None, limit, None).kernel, *args).tile_sizes == {"M": tile}
        assert len(search.trials) == count


def test_a_wrong_result_is_reported_and_never_chosen(clock, monkeypatch):
    monkeypatch.setattr(tuning, "check_tiles", lambda *_: None)  # As for a fault of the compiler.

    @lw.kernel([lw.WorkgroupConstraint(M, BLOCK)])
    def leaky(x: lw.Memory[M], out: lw.Memory[M]):
        lw.write(lw.read(x), out, {M: lw.select(lw.self_index(M) < BLOCK, lw.self_index(M), -1)})

    clock({None: 3.0, 128: 2.0, 64: 1.0}.get)
    x = torch.randn(100)
    with pytest.warns(RuntimeWarning, match="M=64 is left out.*36 of 100 elements of 'out'"):
        tuned = lw.autotune(leaky, x, x.clone(), space={M: [64, 128]})
    assert chosen(tuned, x, x).tile_sizes == {"M": 128}


def test_a_candidate_that_does_not_fit_is_skipped(clock):
    clock(lambda tile: 1.0)
    search = Search(gemm, operands(8, 8, 8))
    search.run({M: [2048], N: [2048]}, 1, None)
    assert [trial.problem for trial in search.trials.values()] == [None, "does not fit"]


def test_a_winner_keeps_to_its_range_of_sizes(clock, tmp_path):
    clock({None: 2.0, 32: 1.0}.get)
    file = written(tmp_path / "t.json", {"kernel": "total", "sizes": {"M": [100, None]}})
    lw.autotune(total.tuned(file), torch.ones(120), torch.zeros(()), file=file, space={M: [32]})
    tiles = [chosen(total.tuned(file), torch.ones(n), torch.zeros(())) for n in (99, 100)]
    assert [division.tile_sizes["M"] for division in tiles] == [BLOCK, 32]


@pytest.mark.parametrize("device", DEVICES)
def test_copies_keep_strides_alignment_and_overlaps(device):
    base = torch.randn(8, 21, device=device, requires_grad=True)
    before, other = base.clone(), torch.randn(10, 8, device=device).T
    program, _, call = add._bind((base[:, 1::2], other, base[:, 2::2]))
    box = Sandbox(program, call.tensors)
    box.reset()
    x, y, out = box.tensors.values()
    assert y is other and out.data_ptr() - x.data_ptr() == 4
    for copy, original in zip((x, y, out), call.tensors.values()):
        assert torch.equal(copy, original) and copy.stride() == original.stride()
        assert copy.data_ptr() % 256 == original.data_ptr() % 256
    out.zero_()
    assert torch.equal(base, before)


@pytest.mark.parametrize("device", DEVICES)
def test_an_update_in_place_is_tuned_on_a_copy(device, recwarn):
    x = torch.zeros(4, 70, device=device).T
    lw.autotune(add, x, None, x, space={M: [16]})(x, None, x)
    assert (x == 1).all() and not [w for w in recwarn if w.category is RuntimeWarning]


@pytest.mark.parametrize("target", ["sm_90a", "gfx942"])
def test_gpu_candidates_vary_tiles_stages_and_waves(target):
    program, _, call = gemm._bind([torch.empty(4096, 4096, dtype=lw.bf16, device="meta")] * 3)
    near = Neighbourhood(program, specialize(call, (), True), target, call.sizes)
    for values in zip(*near.around(near.start())):
        assert len(set(values)) > 1


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"space": {K: [4]}}, r"for K.*axes \(M\)"),
        ({"space": {M: []}}, "list of positive integers"),
        ({"space": {"stages": 2}}, "Cannot try 2 for stages"),
        ({"trials": 0}, "trials is 0"),
    ],
)
def test_bad_options_are_refused(options, message):
    with pytest.raises(ArgumentError, match=message):
        lw.autotune(total, torch.ones(4), torch.zeros(()), **options)


def test_what_cannot_be_timed_is_refused():
    x = torch.ones(4, 4)
    with lw.emulate("sm_80"), pytest.raises(TargetError, match="Cannot time code for sm_80"):
        lw.autotune(add, x, x, x)
    with pytest.raises(ArgumentError, match="writes nothing"):
        lw.autotune(add, x[:0], None, x[:0])
    with pytest.raises(ArgumentError, match="device 'meta'"):
        lw.autotune(add, x.to("meta"), None, x.to("meta"))


@pytest.mark.full
@pytest.mark.filterwarnings("error::RuntimeWarning")
@pytest.mark.parametrize("device", DEVICES)
def test_a_tuned_product_is_right(device):
    a, b, c = operands(520, 264, 328, device)
    lw.autotune(gemm, a, b, c, trials=24 if device == "cuda" else 4)(a, b, c)
    assert torch.equal(c, a.float() @ b.float().T)


# Stages and waves


@pytest.mark.parametrize(
    ("target", "stages", "waves", "threads"),
    [
        ("sm_90a", 2, 4, 256),
        pytest.param("sm_90a", 5, 8, 384, marks=pytest.mark.full),
        pytest.param("sm_90a", 1, 8, 384, marks=pytest.mark.full),
        pytest.param("sm_80", 1, 8, 256, marks=pytest.mark.full),
    ],
)
def test_hints_reach_the_gpu(target, stages, waves, threads):
    kernel = gemm.tuned({M: 128, N: 64, K: 64}, stages=stages, waves=waves)
    a, b, c = operands(130, 64, 400)
    with lw.emulate(target) as launched:
        kernel(a, b, c)
    assert torch.equal(c, a.float() @ b.float().T)
    resources, step = launched[0].resources, (128 + 64) * 64 * 2
    assert resources["threads"] == threads
    assert stages * step <= resources["shared_bytes"] < stages * step + c.itemsize * 128 * 64 + 4096


@pytest.mark.parametrize("columns", [160, pytest.param(256, marks=pytest.mark.full)])
def test_four_warp_groups_take_a_tile_that_exceeds_their_registers(place, columns):
    a, b, c = (x.to(place.device) for x in operands(260, 300, 64))
    with lw.emulate("sm_90a") as launched:
        gemm.tuned({M: 256, N: columns, K: 32}, waves=16)(a, b, c)
    assert torch.equal(c, a.float() @ b.float().T)
    assert launched[0].resources["threads"] == 640  # This assembles the code, if ptxas is here.


def test_later_hints_override_earlier_ones():
    kernel = gemm.tuned(stages=2, waves=4).tuned(target="sm_90a", stages=3)
    found = [chosen(kernel, *operands(1, 1, 1), target=target) for target in ("sm_80", "sm_90a")]
    assert [(division.stages, division.waves) for division in found] == [(2, 4), (3, 4)]
    for mistake in (lambda: gemm.tuned(stages=0), lambda: lw.HardwareConstraint(stages=(2,))):
        with pytest.raises(DefinitionError, match="stages is"):
            mistake()


# The file


def test_entries_apply_by_dtype_and_size(tmp_path):
    file = written(
        tmp_path / "tuning.json",
        {"kernel": "add", "dtypes": {"x": "f32"}, "tiles": {"M": 2}},
        {"kernel": "add", "dtypes": {"y": None}, "sizes": {"N": 3}, "tiles": {"M": 4}},
        {"kernel": "another", "tiles": {"Z": 8}},
    )
    file.write_bytes(file.read_text().encode("utf-16"))  # As PowerShell saves it.
    x, wide, half = torch.ones(1, 3), torch.ones(1, 4), torch.ones(1, 4).half()
    calls = [(x, x, x), (x, None, x), (wide, None, wide), (half, None, half)]
    assert [chosen(add.tuned(file), *args).tile_sizes["M"] for args in calls] == [2, 4, 2, None]


def test_writers_keep_each_others_entries(tmp_path):
    file, link = written(tmp_path / "tuning.json"), tmp_path / "link.json"
    link.symlink_to(file)
    entries = [tuning.Tuning("add", sizes={"N": n}, tiles={"M": 8}) for n in range(16)]
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda entry: tuning.store(link, entry), entries * 2))
    assert sorted(tuning.read(file), key=lambda entry: entry.sizes["N"]) == entries
    assert sorted(tmp_path.iterdir()) == [link, file] and link.is_symlink()


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "damaged"),
        (b'{"format": "lorawave-tuning", "version": 1, "entr', "damaged.*line 1"),
        (b"\x89PNG\xff", "no tuning file"),
        (b'{"lr": 0.1}', "no tuning file"),
        (b'{"entries": [], "entries": []}', '"entries" twice'),
        (HEAD | {"version": 2}, "version 2.*Upgrade"),
        (HEAD, '"entries"'),
        (HEAD | {"entries": [3]}, 'Entry 1.*"kernel"'),
        (HEAD | {"entries": [{"kernel": "a", "tile": {}}]}, '"tile". Its fields'),
        (HEAD | {"entries": [{"kernel": "a", "target": "sm_90"}]}, "one of cpu"),
        (HEAD | {"entries": [{"kernel": "a", "tiles": {"M": "8"}}]}, "positive integers"),
        (HEAD | {"entries": [{"kernel": "a", "sizes": {"M": [9, 1]}}]}, "ranges"),
    ],
)
def test_a_bad_file_is_refused_and_kept(tmp_path, content, message):
    file = tmp_path / "tuning.json"
    file.write_bytes(content if isinstance(content, bytes) else json.dumps(content).encode())
    before = file.read_bytes()
    with pytest.raises(ArtifactError, match=message):
        total.tuned(file)
    with pytest.raises(ArtifactError, match=message):
        lw.autotune(total, torch.ones(4), torch.zeros(()), file=file)
    assert file.read_bytes() == before


def test_missing_files_and_stale_entries_are_errors(tmp_path):
    with pytest.raises(ArtifactError, match="Cannot read"):
        total.tuned(tmp_path / "absent.json")
    with pytest.raises(ArtifactError, match="Cannot write"):
        lw.autotune(total, torch.ones(4), torch.zeros(()), file=tmp_path / "absent" / "t.json")
    with pytest.raises(ArtifactError, match="'Z' in \"tiles\""):
        total.tuned(written(tmp_path / "t.json", {"kernel": "total", "tiles": {"Z": 8}}))


def test_the_library_ships_its_exceptions():
    weight, a, b, size = map(torch.ones, [(1, 1, 1, 128), (8, 1, 1, 128), (1, 8), (1, 1, 1)])
    args = weight, a, b, None, b[:, :0], None, size, 15.0, 0.0, weight
    assert chosen(quantize, *args).tile_sizes["C"] == 64


def test_the_command_prints_and_stores_its_choice(clock, tmp_path, capsys, monkeypatch):
    main = pytest.importorskip("lorawave.cli", reason="needs typer and rich").main
    monkeypatch.setattr(sys, "path", [*sys.path])
    clock({None: 2.0, 16: 1.0, 32: 3.0}.get)
    file, kernel = tmp_path / "tuning.json", f"{Path(__file__)}:total"
    options = ["--arg", "x=f32[120]", "--arg", "out=f32[]", "--space", "M=16,32", "--cpu"]
    with pytest.raises(SystemExit, match="0"):
        main(["tune", kernel, *options, "-o", str(file)])
    assert capsys.readouterr().out.startswith("* M=16")
    assert [entry.tiles for entry in tuning.read(file)] == [{"M": 16}]
