"""A ridge or logistic regression as a sum of trees, from which a booster can continue.

Each feature is binned by quantile and mapped to normal scores, so its term is a step function: one
tree that splits only on that feature. SHAP values and export therefore need no special case.
"""

from collections.abc import Sequence
from functools import cache
from typing import NamedTuple

import numpy as np
from scipy.optimize import minimize
from scipy.special import logsumexp, ndtri

from quickwood.binning.quantiles import compute_quantile_boundaries
from quickwood.boosting import Booster, Dataset
from quickwood.core.blas import limit_blas_threads
from quickwood.core.matrix import get_column, get_shape, is_sparse, to_host
from quickwood.core.remote_matrix import materialize_matrix
from quickwood.features.target import compute_column_scales
from quickwood.jit.random import generate_permutation
from quickwood.tree.buffer import CATEGORY_SET_BYTES
from quickwood.tree.ensemble import TreeEnsemble

_BIN_COUNT = 32
_MAX_FITTED_ROWS = 10_000
_MAX_ITERATIONS = 25
_PENALTIES = np.logspace(0, 5, 11)


class _BinnedFeature(NamedTuple):
    """A feature's quantile bins. Missing values are in `missing_bin`, that of the median."""

    feature_index: int
    boundaries: np.ndarray
    missing_bin: int
    row_counts: np.ndarray
    scores: np.ndarray  # of each bin, with a mean of 0 and a variance of 1 over the rows
    sampled_bins: np.ndarray


def fit_linear_booster(
    dataset: Dataset, feature_indices: Sequence[int], class_count: int
) -> Booster | None:
    """Return a booster with one tree per feature, or None if every feature is constant."""
    row_count, feature_count = get_shape(dataset.matrix)
    rows = np.sort(generate_permutation(row_count, 0)[:_MAX_FITTED_ROWS])
    matrix = to_host(materialize_matrix(dataset.matrix))
    matrix = matrix.tocsc() if is_sparse(matrix) else matrix
    features = []
    for index in feature_indices:
        values = (
            matrix[:, [index]].toarray()[:, 0] if is_sparse(matrix) else get_column(matrix, index)
        )
        if feature := _bin_feature(index, values.astype(np.float64), rows):
            features.append(feature)
    weight = np.ones(len(rows)) if dataset.weight is None else dataset.weight[rows].astype(float)
    if not features or not weight.any():
        return None
    design = np.array([feature.scores[feature.sampled_bins] for feature in features]).T
    link = "softmax" if class_count > 2 else "logistic" if class_count else "identity"
    targets = dataset.labels.values[rows].astype(np.float64)
    scales = np.ones(1)
    if link == "identity" and targets.shape[1] > 1:  # the targets share one penalty
        scales = compute_column_scales(targets)
        targets /= scales
    if link == "softmax":
        targets = (targets == np.arange(class_count)).astype(np.float64)
    with limit_blas_threads():
        intercepts, slopes = _fit_regression(design, targets, weight / weight.mean(), link)
    # A tree's gain is its loss reduction, on the scale of the other trees' gains.
    hessians = np.ones(1) if link == "identity" else targets.var(axis=0)
    total_weight = row_count if dataset.weight is None else dataset.weight.sum(dtype=np.float64)
    gains = total_weight * (np.square(slopes) * hessians).sum(axis=1)
    trees = TreeEnsemble.from_ensembles(list(map(_build_tree, features, slopes * scales, gains)))
    return Booster(trees, intercepts * scales, link, feature_count)


def _bin_feature(index: int, values: np.ndarray, rows: np.ndarray) -> _BinnedFeature | None:
    """Bin `values` at the quantiles of `values[rows]`; return None if there is only one bin."""
    sorted_values = np.sort(values[rows][np.isfinite(values[rows])])
    if not len(sorted_values):
        return None
    boundaries = compute_quantile_boundaries(sorted_values, _BIN_COUNT)
    if not len(boundaries):
        return None
    missing_bin = int(boundaries.searchsorted(sorted_values[len(sorted_values) // 2]))
    bins = np.where(np.isnan(values), missing_bin, boundaries.searchsorted(values))
    row_counts = np.bincount(bins, minlength=len(boundaries) + 1)
    fractions = row_counts / len(values)
    scores = ndtri(np.clip(fractions.cumsum() - fractions / 2, 0.01, 0.99))
    scores -= (scores * fractions).sum()
    scores /= np.sqrt((np.square(scores) * fractions).sum()) or 1.0
    return _BinnedFeature(index, boundaries, missing_bin, row_counts, scores, bins[rows])


def _fit_regression(
    design: np.ndarray, targets: np.ndarray, weight: np.ndarray, link: str
) -> tuple[np.ndarray, np.ndarray]:
    """Return the intercepts, of shape (outputs,), and the slopes, of shape (features, outputs).

    The L2 penalty minimizes the generalized cross-validation error of the least squares fit.
    """
    row_count, weights = len(design), weight[:, None]
    means, target_means = weight @ design / row_count, weight @ targets / row_count
    design, residuals = design - means, targets - target_means
    eigenvalues, eigenvectors = np.linalg.eigh(design.T @ (weights * design))
    projections = eigenvectors.T @ (design.T @ (weights * residuals))
    shrinkage = 1 / (eigenvalues + _PENALTIES[:, None])
    explained = (2 - eigenvalues * shrinkage) * shrinkage @ np.square(projections).sum(axis=1)
    free_fractions = np.maximum(1 - (eigenvalues * shrinkage).sum(axis=1) / row_count, 1e-6)
    errors = ((weights * np.square(residuals)).sum() - explained) / np.square(free_fractions)
    best = errors.argmin()
    if link == "identity":
        slopes = eigenvectors @ (shrinkage[best, :, None] * projections)
        return target_means - means @ slopes, slopes

    # In this basis the Hessian at the constant model is about the identity, so L-BFGS is fast.
    rates = np.clip(target_means, 0.5 / row_count, 1 - 0.5 / row_count)
    hessian = np.mean(rates * (1 - rates))
    basis = eigenvectors * np.sqrt(shrinkage[best] / hessian)
    intercept_scale = (row_count * hessian) ** -0.5
    inputs = np.column_stack([np.full(row_count, intercept_scale), design @ basis])
    penalties = np.append(0, _PENALTIES[best] * shrinkage[best])[:, None]
    base_score = np.log(rates if link == "softmax" else rates / (1 - rates))

    def compute_loss_and_gradient(flat_coefficients: np.ndarray) -> tuple[float, np.ndarray]:
        coefficients = flat_coefficients.reshape(len(penalties), -1)
        margins = base_score + inputs @ coefficients
        if link == "softmax":
            normalizers = logsumexp(margins, axis=1, keepdims=True)
        else:
            normalizers = np.logaddexp(0, margins)
        loss = (weights * normalizers).sum() - (weights * targets * margins).sum()
        loss += (penalties * np.square(coefficients)).sum() / 2
        gradient = inputs.T @ (weights * (np.exp(margins - normalizers) - targets))
        return loss, (gradient + penalties * coefficients).ravel()

    solution = minimize(
        compute_loss_and_gradient,
        np.zeros(len(penalties) * len(base_score)),
        jac=True,
        method="L-BFGS-B",
        options={"maxiter": _MAX_ITERATIONS, "ftol": 1e-5},
    ).x.reshape(len(penalties), -1)
    slopes = basis @ solution[1:]
    return base_score + intercept_scale * solution[0] - means @ slopes, slopes


@cache
def _plan_balanced_tree(bin_count: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the leaf that each split divides, and the first bin of each leaf."""
    split_leaves, first_bins, end_bins = [], [0], [bin_count]
    while len(first_bins) < bin_count:
        leaf = int(np.subtract(end_bins, first_bins).argmax())
        split_leaves.append(leaf)
        first_bins.append((first_bins[leaf] + end_bins[leaf]) // 2)
        end_bins.append(end_bins[leaf])
        end_bins[leaf] = first_bins[-1]
    return np.array(split_leaves, np.int32), np.array(first_bins)


def _build_tree(feature: _BinnedFeature, slopes: np.ndarray, gain: float) -> TreeEnsemble:
    """Return the tree whose leaves are the bins of `feature`. Its splits share `gain` equally."""
    split_count = len(feature.boundaries)
    split_leaves, leaf_bins = _plan_balanced_tree(split_count + 1)
    return TreeEnsemble(
        split_counts=np.array([split_count], np.int32),
        first_output=np.zeros(1, np.int32),
        leaf=split_leaves,
        feature=np.full(split_count, feature.feature_index, np.int32),
        threshold=np.nextafter(feature.boundaries[leaf_bins[1:] - 1], np.inf),
        missing_right=feature.missing_bin >= leaf_bins[1:],
        gain=np.full(split_count, min(gain / split_count, np.finfo(np.float32).max), np.float32),
        category_sets=np.zeros((0, CATEGORY_SET_BYTES), np.uint8),
        values=np.outer(feature.scores[leaf_bins], slopes),
        leaf_row_counts=feature.row_counts[leaf_bins],
    )
