"""`python -m tests.sweep RESULTS [KIND ...]` sweeps what RESULTS lacks or has as failed, or else
the given architectures. It adds a line of JSON for each, and prints the totals."""

import collections
import json
import re
import sys
import traceback
from pathlib import Path

from .compare import Unbuildable, compare
from .tiny import KINDS


def outcome(kind):
    try:
        return compare(kind)
    except Unbuildable as error:
        return {"left out": str(error)}
    except Exception:
        return {"failed": traceback.format_exc(limit=-4)}


def heading(result):
    if "failed" in result:
        return "FAILED"
    if "left out" in result:
        return "left out, " + result["left out"].partition(":")[0]
    general = r"^\S+ (?=does not|has no|is fused)"
    reasons = "; ".join(sorted({re.sub(general, "it ", why) for why in result["reasons"]}))
    if result["fused"]:
        return f"equal, partly fused: {reasons}" if reasons else "equal and fused"
    return f"equal, not fused: {reasons}" if reasons else "equal, no attention found or reached"


def main(file, *chosen):
    path = Path(file)
    path.touch()
    results = dict(map(json.loads, path.read_text().splitlines()))
    for kind in chosen or [k for k in KINDS if "failed" in results.get(k, ["failed"])]:
        results[kind] = outcome(kind)
        with path.open("a") as lines:
            print(json.dumps([kind, results[kind]]), file=lines)
    totals = collections.Counter(map(heading, results.values()))
    print(f"{len(results)} of {len(KINDS)} architectures")
    for text, count in sorted(totals.items()):
        print(f"{count:5} {text}")
    return "FAILED" in totals


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
