"""Drawing one tree, with its root on the left and its leaves on the right."""

from __future__ import annotations

import textwrap
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from quickwood.core.validation import integer_in_range, validate_parameter
from quickwood.model_api import FittedModel, to_fitted_model
from quickwood.report.conditions import ConditionFormatter
from quickwood.report.drawing import COLORS, GRAY, escape_label, prepare_axes

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_MAX_DEPTH = 8
_MAX_LISTED_CATEGORIES = 3
_MAX_LINE_LENGTH = 32
_MAX_LINE_COUNT = 3
_COLUMN_WIDTH_INCHES = 2.8
_ROW_HEIGHT_INCHES = 0.55
_SPLIT_COLOR = "#f3f5f4"
_POSITIVE_LEAF_COLOR = "#d5ebe1"
_NEGATIVE_LEAF_COLOR = "#fae3cc"


@dataclass
class _NodeBox:
    """A positioned node of the diagram."""

    depth: int
    y: float
    text: str
    color: str
    children: tuple[_NodeBox, ...] = ()  # the "yes" branch, then the "no" branch
    missing_branch: int | None = None  # the index in `children` that missing values take


class TreeDiagram:
    """The layout of one tree. A node is a split's index within the tree, or `~leaf`."""

    def __init__(self, model: FittedModel, tree: int, max_depth: int) -> None:
        self._trees = trees = model.booster.trees
        validate_parameter("tree", tree, integer_in_range(0, len(trees) - 1))
        validate_parameter("max_depth", max_depth, integer_in_range(1, _MAX_DEPTH))
        self._model, self._tree, self._max_depth = model, tree, max_depth
        self._first_split = trees.split_offsets[tree]
        self._nodes = trees.compute_topology().nodes[self._first_split :]
        self._formatter = ConditionFormatter(model, _MAX_LISTED_CATEGORIES)
        self._row_count = self._column_count = 0
        self._root = self._lay_out_node(0 if trees.split_counts[tree] else ~0, depth=0)

    @property
    def size(self) -> tuple[float, float]:
        """The figure size in inches at which the text fits."""
        return _COLUMN_WIDTH_INCHES * self._column_count, _ROW_HEIGHT_INCHES * self._row_count + 0.9

    def _lay_out_node(self, node: int, depth: int) -> _NodeBox:
        self._column_count = max(self._column_count, depth + 1)
        if node < 0 or depth == self._max_depth:
            self._row_count += 1
            return _NodeBox(depth, self._row_count, *self._describe_subtree(node))
        split, record = self._first_split + node, self._nodes[node]
        right = self._lay_out_node(record["right"], depth + 1)
        left = self._lay_out_node(record["left"], depth + 1)
        condition = self._formatter.format_split(split)
        lines = textwrap.wrap(
            condition, _MAX_LINE_LENGTH, max_lines=_MAX_LINE_COUNT, placeholder=" …"
        )
        text = "\n".join([*map(escape_label, lines), f"{int(record['row_count']):,} rows"])
        box = _NodeBox(depth, (right.y + left.y) / 2, text, _SPLIT_COLOR, (right, left))
        if self._formatter.get_category_encoder(split) is None:
            box.missing_branch = int(not self._formatter.missing_right[split])
        return box

    def _find_leaves(self, node: int) -> np.ndarray:
        """Return the indices in the ensemble of the leaves under `node`."""
        level, leaves = np.array([node]), []
        while len(level):
            leaves.append(~level[level < 0])
            splits = self._nodes[level[level >= 0]]
            level = np.append(splits["left"], splits["right"])
        return self._trees.leaf_offsets[self._tree] + np.concatenate(leaves)

    def _describe_subtree(self, node: int) -> tuple[str, str]:
        """Return the text and color of a leaf or truncated subtree: its largest mean output."""
        leaves = self._find_leaves(node)
        row_counts = self._trees.leaf_row_counts[leaves]
        values = np.average(self._trees.values[leaves], 0, row_counts if row_counts.any() else None)
        index = int(np.argmax(values) if values.max() > 0 else np.argmin(values))
        text = f"{values[index]:+.3g}"
        if len(self._model.booster.base_score) > 1:
            output = self._trees.first_output[self._tree] + index
            text += f" for {escape_label(self._model.metadata.get_output_name(output), 16)}"
        text += f"\n{row_counts.sum():,} rows"
        if node >= 0:
            text += f" in {len(leaves):,} leaves"
        return text, _POSITIVE_LEAF_COLOR if values[index] > 0 else _NEGATIVE_LEAF_COLOR

    def draw_tree(self, ax: Axes | None) -> Axes:
        ax = prepare_axes(ax, self.size)
        _draw_box(ax, self._root)
        ax.set(xlim=(-0.45, self._column_count - 0.6), ylim=(self._row_count + 0.6, 0.4))
        ax.set_title(f"Tree {self._tree}", loc="left", fontweight="bold", fontsize=11)
        ax.set_title("* the branch of missing values", loc="right", fontsize=8, color=GRAY)
        ax.set_axis_off()
        return ax


def _draw_box(ax: Axes, box: _NodeBox) -> None:
    """Draw `box`, the edges to its children, and their subtrees."""
    style = {"boxstyle": "round,pad=0.4", "fc": box.color, "ec": GRAY, "lw": 0.7}
    ax.text(box.depth, box.y, box.text, ha="center", va="center", size=8, bbox=style)
    corner_x = box.depth + 0.42
    for branch, child in enumerate(box.children):
        color = (COLORS[0], GRAY)[branch]
        xs, ys = [box.depth, corner_x, corner_x, child.depth], [box.y, box.y, child.y, child.y]
        ax.plot(xs, ys, color=color, lw=0.9)
        label = ("yes", "no")[branch] + ("*" if branch == box.missing_branch else "")
        ax.annotate(
            label, (corner_x, child.y), (3, 2), textcoords="offset points", size=8, color=color
        )
        _draw_box(ax, child)


def plot_tree(model: object, tree: int = 0, *, max_depth: int = 3, ax: Axes | None = None) -> Axes:
    """Draw one tree, with the names of columns and categories.

    Parameters
    ----------
    model : estimator, ClickModel or Recommender
        A fitted model.
    tree : int, default=0
        Index of the tree.
    max_depth : int, default=3
        Number of levels to draw, from 1 to 8. A truncated subtree shows its mean value.
    ax : matplotlib.axes.Axes, default=None
        The axes to draw on. By default, those of a new figure.

    Returns
    -------
    matplotlib.axes.Axes
    """
    return TreeDiagram(to_fitted_model(model), tree, max_depth).draw_tree(ax)
