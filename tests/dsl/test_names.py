"""Whatever an author calls a kernel, its axes, its variables or its file stays text."""

import ast
import re

import pytest
import sympy
import torch
from tensors import assert_equal

import lorawave as lw
from lorawave.dsl.errors import TargetError

NASTY = 'a""" \'\\\n\r\0\u2028 }{ %v0 @x // */ (\nraise SystemExit #\\'

SOURCE = '''
decorate = lw.kernel([lw.WorkgroupConstraint(M), lw.TilingConstraint(K)])
def kernel(देव: lw.Memory[M, K, N], nl: lw.Memory[N], module: lw.Memory[M, N], 倍: int):
    """It's "quoted", \\"\\"\\" and \\\\ spans
    lines. }} %0"""
    @lw.iterate(K, init_args=[lw.Register[M, N](0.0)])
    def сумма(λ):
        return λ + lw.sum(lw.read(देव), K) + len("\f\\"\\\\") - 3
    lw.write(сумма + lw.read(nl) * 倍, module)
'''

CASES = {
    "quotes and newlines": (NASTY, NASTY.replace("\0", "").replace("/", ""), [NASTY, '"', "\\"]),
    "keywords": ("class", "import", ["for", "None", "func.func"]),
    "other scripts": ("核 x²", "é \udcff 核", ["ﬁ", "fi", "٣௰"]),
    "the compiler's own": ("device", "main", ["nl", "1", "word"]),
    "IREE's own": ("hal", "-", ["module", "all", "M-N"]),
}


def define(folder, name, file, axes):
    path = folder / f"{file}.py"
    path.write_text(SOURCE, "utf-8")
    scope = {"lw": lw} | {x: sympy.Symbol(axis, integer=True) for x, axis in zip("MKN", axes)}
    exec(compile(SOURCE, str(path), "exec"), scope)
    scope["kernel"].__name__ = name
    return scope["decorate"](scope["kernel"])


def arguments():
    return torch.randint(9, (5, 7, 4)).float(), torch.arange(4), torch.empty(5, 4), 3


def check(kernel):
    a, b, out, times = arguments()
    kernel(a, b, out, times)
    assert_equal(out, a.sum(1) + b * times)


def on(*targets):
    return [
        pytest.param(case, target, marks=pytest.mark.full if n and target != "trn2" else ())
        for n, case in enumerate(CASES)
        for target in targets
    ]


@pytest.mark.parametrize(("case", "target"), on("cpu", "sm_90a", "gfx942", "trn2"))
def test_the_kernel_runs_and_its_saved_file_loads(case, target, tmp_path):
    kernel = lw.compile(define(tmp_path, *CASES[case]), *arguments(), target=target)
    kernel.save(tmp_path / "saved")
    loaded = lw.load(tmp_path / "saved")
    assert loaded.name == CASES[case][0]
    with lw.emulate(target):
        check(kernel)
        if target in ("cpu", "trn2"):
            check(loaded)
    if target == "trn2":
        tree = ast.parse((tmp_path / "saved").read_bytes())
        assert not any(isinstance(node, ast.Raise) for node in ast.walk(tree))
        assert {type(node) for node in tree.body[1:]} == {ast.Import, ast.FunctionDef, ast.ClassDef}
    if target == "sm_90a":  # The driver's assembler takes ASCII alone.
        assert kernel.stages["asm"].isascii()
        assert not re.search("^raise", kernel.stages["asm"], re.MULTILINE)


@pytest.mark.full
def test_a_name_that_iree_keeps_for_itself_runs_but_is_not_saved(tmp_path):
    kernel = define(tmp_path, "__init", "file", "MKN")
    check(kernel)
    with pytest.raises(TargetError, match="Rename the kernel"):
        lw.compile(kernel, *arguments()).save(tmp_path / "saved")
