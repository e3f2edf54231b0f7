"""Compiles a fixed set of kernels at two commits, and shows where their code differs.

python tools/codediff.py [OLD [NEW]] [--target NAME]... [--case WORD]... [--asm] [--diff]

OLD is HEAD and NEW the working tree, unless given. Source locations and the names of values do not
count. Code is kept between runs, by the content of its tree. The exit status is 1 if any differs.
"""

import argparse
import difflib
import hashlib
import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
from collections import Counter
from pathlib import Path

import platformdirs

ROOT = Path(__file__).resolve().parent.parent
CASES = ROOT / "tools" / "codediff_cases.py"
FOLDERS = "lorawave", "playground"
CACHE = platformdirs.user_cache_path("lorawave-codediff")

_NAME = re.compile(r"%([a-z]*|cst_)\d+\b([#:]\d+)?")
_FUNCTION = re.compile(r"^#translation[^\n]*|^( *)func\.func @lw_.*?^\1}", re.MULTILINE | re.DOTALL)
_OP = re.compile(r'^\s*(?:%[^=]*= |@!?%\w+ )?"?([a-z][\w.]*)', re.MULTILINE)


def copy_tree(commit: str | None, folder: Path) -> None:
    """The working tree is copied too, so that it can be edited meanwhile."""
    if commit is None:
        for name in FOLDERS:
            shutil.copytree(ROOT / name, folder / name)
        return
    git = subprocess.run(["git", "archive", commit, *FOLDERS], cwd=ROOT, stdout=subprocess.PIPE)
    if git.returncode:
        sys.exit(git.returncode)
    subprocess.run(["tar", "-xC", folder], input=git.stdout, check=True)


def code_at(commit: str | None, options: argparse.Namespace) -> dict[str, Path]:
    """The file with each kernel's code, by target, case and kernel."""
    with tempfile.TemporaryDirectory() as name:
        copy_tree(commit, tree := Path(name))
        sources = sorted(x for x in tree.rglob("*") if x.suffix in (".py", ".json"))
        digest = hashlib.sha256(b"".join(x.read_bytes() for x in (CASES, *sources))).hexdigest()
        kept = CACHE / digest[:16] / ("asm" if options.asm else "source")
        request = json.dumps([str(kept), options.target, options.case, options.asm])
        env = {"PYTHONPATH": name, "LORAWAVE_CACHE_DIR": f"{name}/cache", "PYTHONHASHSEED": "0"}
        worker = subprocess.run(
            [sys.executable, CASES, request], cwd=tree, env=os.environ | env, stdout=subprocess.PIPE
        )
    if worker.returncode:
        sys.exit(f"The kernels of {commit or 'the working tree'} could not be compiled.")
    files = [x for case in worker.stdout.decode().splitlines() for x in (kept / case).iterdir()]
    return {str(x.relative_to(kept)): x for x in sorted(files)}


def device_code(file: Path) -> str:
    """Of MLIR, the kernel's function and its workgroup's size, without the host's part."""
    code = file.read_text()
    return (
        "\n".join(match[0] for match in _FUNCTION.finditer(code)) if "func.func" in code else code
    )


def summary(old: str, new: str) -> str:
    counts = Counter(_OP.findall(new))
    counts.subtract(_OP.findall(old))
    changes = sorted((x for x in counts.items() if x[1]), key=lambda x: -abs(x[1]))
    if changes:
        return ", ".join(f"{n:+} {op}" for op, n in changes[:8]) + ", ..." * (len(changes) > 8)
    same = sorted(_unnamed(old)) == sorted(_unnamed(new))
    return "the same ops, in another order or on other values" if same else "other constants"


def _unnamed(code: str) -> list[str]:
    """One more op renumbers all the values after it, which would bury the difference."""
    return _NAME.sub("%", code).splitlines()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("old", nargs="?", default="HEAD")
    add("new", nargs="?")
    add("-t", "--target", action="append", default=[], help="only this target")
    add("-k", "--case", action="append", default=[], help="only cases with this in their name")
    add("--asm", action="store_true", help="run iree-compile too, and compare assembly")
    add("--diff", action="store_true", help="print the lines that differ")
    options = parser.parse_args()
    old, new = code_at(options.old, options), code_at(options.new, options)
    names, differing = sorted(old.keys() | new.keys()), 0
    for name in names:
        if name not in old or name not in new:
            print(f"{name}: {'new' if name in new else 'gone'}")
        elif (before := device_code(old[name])) != (after := device_code(new[name])):
            print(f"{name}: {summary(before, after)}")
            if options.diff:
                paths = str(old[name]), str(new[name])
                lines = difflib.unified_diff(_unnamed(before), _unnamed(after), *paths, lineterm="")
                print(*lines, sep="\n")
        else:
            continue
        differing += 1
    print(f"{differing} of {len(names)} kernels differ.")
    sys.exit(bool(differing))


if __name__ == "__main__":
    main()
