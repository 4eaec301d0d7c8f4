"""Charts, from matplotlib, which is optional."""

import importlib.util
from collections.abc import Mapping, Sequence
from pathlib import Path

from clpool.cli.paths import check_writable, writing
from clpool.errors import RequestError

Panel = Mapping[str, Sequence[tuple[float, float]]]
"""Lines by label, each a list of points."""

_SUFFIXES = (".png", ".svg", ".pdf")


def check_plot(path: Path | None) -> None:
    if path is None:
        return
    if path.suffix.lower() not in _SUFFIXES:
        raise RequestError(f"cannot draw {path}: expected a name that ends in {', '.join(_SUFFIXES)}")
    if importlib.util.find_spec("matplotlib") is None:
        raise RequestError("--plot needs matplotlib: install clpool with its `plot` extra")
    check_writable(path)


def draw(path: Path, title: str, across: str, throughput: Panel, latency: Panel) -> None:
    """Two panels side by side: positions a second, and seconds."""
    from matplotlib.figure import Figure
    from matplotlib.ticker import EngFormatter

    figure = Figure(figsize=(10, 4), layout="constrained")
    figure.suptitle(title, parse_math=False)
    left, right = figure.subplots(1, 2)
    for axes, panel, label, unit in ((left, throughput, "positions a second", ""), (right, latency, "latency", "s")):
        for name, points in panel.items():
            axes.plot([x for x, _ in points], [y for _, y in points], "o--" if "p99" in name else "o-", label=name)
        ticks = sorted({x for points in panel.values() for x, _ in points})
        axes.set(xlabel=across, ylabel=label, xscale="log", yscale="log" if unit else "linear")
        axes.set_xticks(ticks, [f"{tick:,.0f}" if tick >= 10 else f"{tick:g}" for tick in ticks])
        axes.minorticks_off()
        axes.yaxis.set_major_formatter(EngFormatter(unit))
        axes.grid(alpha=0.3)
        axes.legend()
    left.set_ylim(bottom=0)
    with writing(path):
        figure.savefig(path, dpi=120)
