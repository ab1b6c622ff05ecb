"""The survival metrics and gradients, against naive quadratic oracles."""

import numpy as np
import pytest
from scipy import stats

from quickwood.boosting import BoostingParams
from quickwood.metrics.survival import RiskSets
from quickwood.objectives import Labels, create_objective
from quickwood.objectives.survival import fit_log_normal

ROW_COUNT = 60


@pytest.fixture(params=[False, True], ids=["unweighted", "weighted"])
def rows(request):
    """Return durations with ties and zeros, events, margins with ties, and weights of mean 1."""
    rng = np.random.default_rng(0)
    weight = rng.integers(4, size=ROW_COUNT) * 1.0 if request.param else np.ones(ROW_COUNT)
    durations, is_event = rng.integers(12, size=ROW_COUNT) * 1.0, rng.random(ROW_COUNT) < 0.6
    margins = rng.normal(size=ROW_COUNT).round(1)
    return durations, is_event, margins, weight / weight[weight > 0].mean()


def to_target(durations, is_event):
    return np.where(is_event, durations, -durations)


def compute_naive_efron_loss(durations, is_event, margins, weight):
    risks, total = weight * np.exp(margins), -(weight * margins)[is_event].sum()
    for time in np.unique(durations[is_event]):
        is_tied = is_event & (durations == time) & (weight > 0)
        for index in range(is_tied.sum()):
            removed_risk = index / is_tied.sum() * risks[is_tied].sum()
            total += weight[is_tied].mean() * np.log(risks[durations >= time].sum() - removed_risk)
    return total


def test_concordance_matches_enumeration_of_pairs(rows):
    durations, is_event, margins, weight = rows
    is_later = (durations > durations[:, None]) | ((durations == durations[:, None]) & ~is_event)
    comparable = is_later * np.outer(weight * is_event, weight)
    concordant = comparable * (np.sign(margins[:, None] - margins) + 1) / 2
    risk_sets = RiskSets(to_target(durations, is_event), 7 * weight)
    assert risk_sets.compute_concordance(margins) == pytest.approx(
        concordant.sum() / comparable.sum()
    )
    expected = [pairs.sum(axis=0) + pairs.sum(axis=1) for pairs in (concordant, comparable)]
    np.testing.assert_allclose(risk_sets.count_pairs(margins), expected, atol=1e-9)


@pytest.mark.parametrize("target", [[-1.0, -2.0], [3.0, 3.0], [-1.0, 2.0], [1.0]])
def test_concordance_without_comparable_pairs_is_nan(target):
    assert np.isnan(RiskSets(np.array(target)).compute_concordance(np.arange(len(target))))


def test_cox_loss_and_gradient_match_efron_likelihood(rows):
    durations, is_event, margins, weight = rows
    labels = Labels(to_target(durations, is_event)[:, None], 7 * weight)
    loss = labels.risk_sets.compute_cox_loss(np.exp(margins))
    assert loss == pytest.approx(compute_naive_efron_loss(*rows) / weight.sum())
    differences = [
        compute_naive_efron_loss(durations, is_event, margins + step, weight)
        - compute_naive_efron_loss(durations, is_event, margins - step, weight)
        for step in 1e-5 * np.eye(ROW_COUNT)
    ]
    objective = create_objective(BoostingParams(loss="cox"), labels)
    gradients, hessians = objective.compute_gradients(labels, margins + 1000)
    np.testing.assert_allclose(gradients * weight, np.divide(differences, 2e-5), atol=1e-5)
    assert (np.abs(gradients) <= 4 * hessians).all()


def test_cox_pseudo_values_match_the_jackknife():
    rng = np.random.default_rng(0)
    target, risks = rng.integers(-20, 40, 300) * 1.0, rng.lognormal(size=300)
    total = len(target) * RiskSets(target).compute_cox_loss(risks)
    jackknife = [
        total - 299 * RiskSets(target[is_kept]).compute_cox_loss(risks[is_kept])
        for is_kept in ~np.eye(300, dtype=bool)
    ]
    values = RiskSets(target).linearize_cox_loss(risks)
    assert values.sum() == pytest.approx(total)
    assert np.corrcoef(values, jackknife)[0, 1] > 0.95


def test_aft_loss_and_derivatives_match_scipy():
    z_scores, scale = np.tile(np.linspace(-5, 40, 91), 2), 0.5
    is_event = np.arange(len(z_scores)) < 91
    labels = Labels(to_target(np.exp(z_scores * scale), is_event)[:, None])
    objective = create_objective(BoostingParams(loss="aft", aft_scale=scale), labels)
    margins = np.zeros(len(labels))
    gradients, hessians = objective.compute_gradients(objective.encode_labels(labels), margins)
    log_density, log_survival = stats.norm.logpdf(z_scores), stats.norm.logsf(z_scores)
    hazards = np.exp(log_density - log_survival)
    np.testing.assert_allclose(
        gradients, -scale * np.where(is_event, z_scores, hazards), 1e-4, 1e-6
    )
    np.testing.assert_allclose(
        hessians, np.where(is_event, 1, hazards * (hazards - z_scores)), 2e-3
    )
    loss = objective.default_metric.bind(labels.target, None, None)(np.exp(margins))
    assert loss == pytest.approx(
        -np.where(is_event, log_density - np.log(scale), log_survival).mean()
    )


def test_log_normal_fit_recovers_the_parameters_under_heavy_censoring():
    rng = np.random.default_rng(0)
    durations, limits = rng.lognormal(5, 0.7, 20_000), rng.uniform(0, 150, 20_000)
    limits[:10] = 0
    target = to_target(np.minimum(durations, limits), durations < limits)
    assert fit_log_normal(Labels(target[:, None])) == pytest.approx((5, 0.7), abs=0.03)
