"""The style that all plots share, and escaping of user text for Matplotlib."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Literal

from quickwood.core.extras import require_extra

if TYPE_CHECKING:
    from matplotlib.artist import Artist
    from matplotlib.axes import Axes
    from matplotlib.container import Container

COLORS = ("#1f6f54", "#d97a1e", "#3569a8", "#a83559", "#7656a3", "#8a7a1c", "#2b9aa6", "#555555")
GRAY = "#8b9390"
_GRID_COLOR = "#e4e8e6"


def prepare_axes(ax: Axes | None, size: tuple[float, float] = (6.4, 4.0)) -> Axes:
    """Style `ax`, or the axes of a new pyplot figure of `size` inches if `ax` is None."""
    if ax is None:
        with require_extra("plot"):
            from matplotlib import pyplot
        _, ax = pyplot.subplots(figsize=size, layout="constrained")
    ax.set_prop_cycle(color=COLORS)
    ax.spines[["top", "right"]].set_visible(False)
    ax.spines[["left", "bottom"]].set_color(GRAY)
    ax.tick_params(color=GRAY)
    ax.set_axisbelow(True)
    return ax


def escape_label(text: object, max_length: int = 40) -> str:
    """Truncate `text` to one line, and escape dollar signs, which would start mathtext."""
    line = "".join(char if char.isprintable() else " " for char in str(text))
    if len(line) > max_length:
        line = line[: max_length - 1] + "…"
    return line.replace("$", r"\$")


def label_axes(
    ax: Axes, title: str, x_label: str, y_label: str, grid: Literal["x", "y", "both"] = "y"
) -> Axes:
    ax.set_title(escape_label(title, 44), loc="left", fontweight="bold", fontsize=11, wrap=True)
    ax.set(xlabel=escape_label(x_label, 60), ylabel=escape_label(y_label, 50))
    ax.grid(axis=grid, color=_GRID_COLOR)
    return ax


def add_legend(ax: Axes, handles: Sequence[Artist | Container], names: Sequence[str]) -> None:
    """Add a legend, outside the axes if it has more than two entries."""
    labels = [escape_label(name, 30) for name in names]
    if len(handles) > 2:
        ax.legend(
            handles, labels, frameon=False, fontsize=9, loc="upper left", bbox_to_anchor=(1, 1)
        )
    else:
        ax.legend(handles, labels, frameon=False, fontsize=9)


def draw_bars[K](ax: Axes, values: Mapping[K, float], max_bar_count: int | None = None) -> None:
    """Draw horizontal bars for the largest `values`, in descending order from the top."""
    names = sorted(values, key=values.__getitem__, reverse=True)[:max_bar_count]
    ax.barh(range(len(names)), [values[name] for name in names], color=COLORS[0], height=0.7)
    ax.set_yticks(range(len(names)), list(map(escape_label, names)))
    ax.invert_yaxis()
    ax.tick_params(axis="y", length=0)
