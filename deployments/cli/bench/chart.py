"""Bar charts of speeds."""

from collections.abc import Mapping
from pathlib import Path

from matplotlib import colormaps
from matplotlib.figure import Figure

Bars = Mapping[str, float]


def draw(panels: Mapping[str, Bars], title: str, path: Path) -> None:
    """One panel under another, each with a scale of its own. A bar's colour follows its name."""
    heights = [len(bars) + 1 for bars in panels.values()]
    figure = Figure(figsize=(8, 0.8 + 0.3 * sum(heights) + 0.2 * len(panels)), layout="constrained")
    figure.suptitle(title, parse_math=False)
    names = list(dict.fromkeys(name for bars in panels.values() for name in bars))
    grid = figure.subplots(len(panels), squeeze=False, height_ratios=heights)
    for axes, (heading, bars) in zip(grid.flat, panels.items(), strict=True):
        colours = [colormaps["tab10"](names.index(name) % 10) for name in bars]
        axes.bar_label(axes.barh(list(bars), list(bars.values()), color=colours), fmt="%.1f", padding=3)
        axes.set_title(heading, loc="left", fontsize="medium", parse_math=False)
        axes.invert_yaxis()
        axes.margins(x=0.1)
        axes.set_xticks([])
        axes.spines[["top", "right", "bottom"]].set_visible(False)
    figure.savefig(path, dpi=150)
