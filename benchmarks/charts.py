"""Draws attention's time and memory against length, from a file that `run.py --charts` wrote.

python benchmarks/charts.py FILE DIR [--format svg|png]

It needs matplotlib (`pip install 'lorawave[charts]'`), but neither torch nor a GPU.
"""

import argparse
import json
from pathlib import Path
from typing import Any

SERIES = "chart"
STYLES = {
    "lorawave": ("lorawave, learned T5 table", "#0969da", "-"),
    "cuDNN, no bias": ("cuDNN, no bias", "#57606a", "--"),
    "FlexAttention, learned table": ("FlexAttention, learned table", "#e08a00", "-"),
    "memory-efficient SDPA, dense bias": ("Memory-efficient SDPA, dense bias", "#b0397a", "-"),
}
CHARTS = {
    "time": ("figures", "Kernel time, ms"),
    "memory": ("peak_mib", "Peak memory beyond the inputs, MiB"),
}
SETTINGS = {
    "font.size": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "svg.hashsalt": "lorawave",  # The same figures then give the same file.
}


def _plot(axes: Any, points: list[dict[str, Any]], field: str) -> None:
    for name, (label, colour, dashes) in STYLES.items():
        if line := [(p["at"], p[field][name]) for p in points if name in p[field]]:
            width = 2.4 if name == "lorawave" else 1.3
            axes.plot(*zip(*line), dashes, color=colour, lw=width, marker="o", ms=3.5, label=label)
    lengths = [point["at"] for point in points]
    axes.set(xscale="log", yscale="log", xlabel="Sequence length")
    axes.set_xticks(lengths, map(str, lengths))
    low, high = axes.get_ylim()
    ticks = [n * 10.0**e for e in range(-2, 6) for n in (1, 2, 5) if low <= n * 10.0**e <= high]
    axes.set_yticks(ticks, [f"{tick:,g}" for tick in ticks])
    axes.minorticks_off()
    axes.grid(axis="y", color="#e6e8eb")


def draw(report: dict[str, Any], folder: Path, suffix: str = "svg") -> None:
    from matplotlib import rc_context
    from matplotlib.figure import Figure

    points = [row for row in report["rows"] if row["series"] == SERIES and row["figures"]]
    if not points:
        raise SystemExit("There is nothing to draw: `run.py --charts DIR` measures the points.")
    folder.mkdir(parents=True, exist_ok=True)
    for name, (field, title) in CHARTS.items():
        with rc_context(SETTINGS):
            figure = Figure(figsize=(4.8, 3.6), layout="constrained")
            axes = figure.subplots()
            _plot(axes, points, field)
            figure.suptitle(title, x=0.02, ha="left", weight="bold")
            work = "Causal attention with backward, 16384 tokens, 16 heads of 128, bf16"
            axes.set_title(f"{work}\n{report['machine']}", loc="left", size=7.5, color="#57606a")
            figure.legend(loc="outside lower center", ncols=2, frameon=False, fontsize=8)
            figure.savefig(folder / f"attention_{name}.{suffix}", dpi=150, metadata={"Date": None})


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", type=Path)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--format", choices=["svg", "png"], default="svg")
    options = parser.parse_args()
    draw(json.loads(options.file.read_text()), options.folder, options.format)
