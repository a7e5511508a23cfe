"""Draws the README's chart, and writes its table, from docs/speed.json.

Given the JSON of the benchmarks of models, linear, MoE and attention, it first makes that of them.
"""

import argparse
import json
import re
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from statistics import geometric_mean
from typing import Any

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

Speeds = dict[str, Any]  # {"setting": ..., "ratios": [...]}

PHASES = ("prompt", "2 to 64 tokens", "decode")
PEERS = {"ggml": "llama.cpp", "ik": "ik_llama.cpp"}
# Each has a contrast of over 3:1 with both white and GitHub's dark background.
COLORS, MARKERS = dict(zip(PEERS.values(), ("#2f81f7", "#d1700f"), strict=True)), "oD"
INK = "#768390"
TICKS = (0.25, 0.5, 1, 2, 4, 8, 16, 32)
_README_BLOCK = re.compile(r"(<!-- benchmarks\.chart -->\n).*?(<!-- end -->)", re.DOTALL)


def _ratios(row: dict[str, Any]) -> Iterator[tuple[str, str, str, float]]:
    """(work, phase, peer, the peer's time over ours)."""
    if "depth" in row:
        depth = f", depth {row['depth']:,}" if row["depth"] else ""
        work, phase = f"whole models{depth}", row["phase"]
    elif "phase" in row:
        work, phase = "softcapped attention", "prompt" if row["phase"] == "prefill" else "decode"
    else:
        work, tokens = ("linear", row["M"]) if "M" in row else ("MoE experts", row["tokens"])
        phase = PHASES[(tokens <= 64) + (tokens == 1)]
    for key, peer in PEERS.items():
        if f"vs {key}" in row:
            yield work, phase, peer, row[f"vs {key}"]


def condense(files: list[Path]) -> Speeds:
    machines, cases = [], defaultdict(list)
    for file in files:
        report = json.loads(file.read_text())
        machines.append({key: report["setting"][key] for key in ("cpu", "isa", "threads", "torch")})
        if machines[-1] != machines[0]:
            raise ValueError(f"{file} is of {machines[-1]}, and {files[0]} of {machines[0]}")
        found = [ratio for row in report["rows"] for ratio in _ratios(row)]
        if not found:
            raise ValueError(f"{file} has no ratio to a peer named {' or '.join(PEERS)}")
        for work, phase, peer, ratio in found:
            cases[work, phase, peer].append(ratio)
    figures = {"low": min, "mean": geometric_mean, "high": max}
    ratios = [
        {"work": work, "phase": phase, "peer": peer, "cases": len(values)}
        | {name: round(figure(values), 2) for name, figure in figures.items()}  # type: ignore[operator]
        for (work, phase, peer), values in cases.items()
    ]
    return {"setting": machines[0], "ratios": ratios}


def _present(speeds: Speeds, key: str) -> list[str]:
    return list(dict.fromkeys(ratio[key] for ratio in speeds["ratios"]))


def _phases(speeds: Speeds) -> list[str]:
    return sorted(_present(speeds, "phase"), key=PHASES.index)


def _draw_phase(axes: Axes, speeds: Speeds, phase: str) -> None:
    works = _present(speeds, "work")
    for ratio in speeds["ratios"]:
        if ratio["phase"] == phase:
            which, color = list(COLORS).index(ratio["peer"]), COLORS[ratio["peer"]]
            y = works.index(ratio["work"]) - 0.18 + 0.36 * which
            axes.plot([ratio["low"], ratio["high"]], [y, y], color=color, linewidth=1.5)
            axes.plot(ratio["mean"], y, MARKERS[which], color=color, markersize=6 - which)
            place: dict[str, Any] = {
                "xytext": (6, 0),
                "textcoords": "offset points",
                "va": "center",
            }
            axes.annotate(f"{ratio['mean']:.2f}", (ratio["high"], y), color=color, **place)
    axes.axvline(1, color=INK, linewidth=1, zorder=0)
    axes.set_title(phase, color=INK, fontweight="bold", fontsize=10)
    axes.set_xscale("log")
    axes.set_xticks(TICKS, [f"{tick:g}\N{MULTIPLICATION SIGN}" for tick in TICKS])
    axes.set_yticks(range(len(works)), works)
    shown = [ratio for ratio in speeds["ratios"] if ratio["phase"] == phase]
    low, high = min(1, *(r["low"] for r in shown)), max(2, *(r["high"] for r in shown))
    margin = (high / low) ** 0.05
    axes.set(xlim=(low / margin, high * margin**5), ylim=(len(works) - 0.5, -0.5))
    axes.minorticks_off()
    axes.tick_params(colors=INK, length=0)
    axes.grid(axis="x", color=INK, alpha=0.25, linewidth=0.5)
    axes.set_frame_on(False)


def draw(speeds: Speeds, path: Path) -> None:
    """Text stays text and the background clear, and the same figures give the same bytes."""
    style: Any = {"svg.fonttype": "none", "svg.hashsalt": "", "font.size": 9}
    with matplotlib.rc_context(style | {"font.sans-serif": ["DejaVu Sans", "Verdana"]}):
        phases, height = _phases(speeds), 0.9 + 0.42 * len(_present(speeds, "work"))
        figure = Figure(figsize=(8.4, height), layout="constrained")
        (panels,) = figure.subplots(1, len(phases), sharey=True, squeeze=False)
        for axes, phase in zip(panels, phases, strict=True):
            _draw_phase(axes, speeds, phase)
        keys = [
            Line2D([], [], color=color, marker=marker, label=f"as a multiple of {peer}'s speed")
            for (peer, color), marker in zip(COLORS.items(), MARKERS, strict=True)
            if peer in _present(speeds, "peer")
        ]
        figure.legend(
            handles=keys, loc="outside lower center", ncols=2, frameon=False, labelcolor=INK
        )
        figure.savefig(path, transparent=True, metadata={"Date": None, "Creator": None})


def markdown(speeds: Speeds) -> str:
    means = {(r["work"], r["phase"], r["peer"]): f"{r['mean']:.2f}" for r in speeds["ratios"]}
    phases, setting = _phases(speeds), speeds["setting"]
    peers = [peer for peer in COLORS if peer in _present(speeds, "peer")]
    lines = [
        "![The ratios of the table below, each with its range](docs/speed.svg)\n",
        f"As a multiple of the speed of {' / '.join(peers)}, built natively. Each is a geometric "
        "mean over models, or formats and shapes,\n"
        "and the chart's lines reach the worst and the best. On "
        f"{setting['threads']} threads with `{setting['isa']}` ({setting['cpu']}).\n",
        f"| work | {' | '.join(phases)} |",
        "|---|" + "--:|" * len(phases),
    ]
    for work in _present(speeds, "work"):
        cells = [" / ".join(means.get((work, p, peer), "-") for peer in peers) for p in phases]
        lines.append(f"| {work} | {' | '.join(cells)} |".replace("- / -", ""))
    return "\n".join(lines) + "\n"


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", nargs="*", type=Path, help="from --json, in the order to show")
    parser.add_argument(
        "--root", type=Path, default=Path(__file__).parent.parent, help="has README.md and docs/"
    )
    args = parser.parse_args(argv)
    data, readme = args.root / "docs" / "speed.json", args.root / "README.md"
    try:
        speeds = condense(args.files) if args.files else json.loads(data.read_text())
        text = readme.read_text()
    except (OSError, ValueError) as error:
        parser.error(str(error))
    if not _README_BLOCK.search(text):
        parser.error(f"{readme} lacks the lines <!-- benchmarks.chart --> and <!-- end -->")
    rows = ",\n".join(map(json.dumps, speeds["ratios"]))
    data.write_text(f'{{"setting": {json.dumps(speeds["setting"])}, "ratios": [\n{rows}\n]}}\n')
    draw(speeds, data.with_suffix(".svg"))
    readme.write_text(_README_BLOCK.sub(lambda ends: ends[1] + markdown(speeds) + ends[2], text))


if __name__ == "__main__":
    main()
