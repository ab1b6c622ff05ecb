"""FeatureSampler: sample sizes, uniformity and interaction constraints."""

import numpy as np
import pytest

from quickwood.backends.cpu.learner.feature_sampler import (
    FeatureSampler,
    restrict_groups,
    sample_leaf_features,
    sample_tree_features,
)
from quickwood.backends.cpu.learner.records import EXCLUDED, SELECTED


def test_samples_have_the_exact_size_and_are_uniform(make_params, call_compiled):
    sampler = FeatureSampler(make_params(20, features_per_tree=10, colsample_bynode=0.3), 1)
    selections = []
    for seed in range(1000):
        call_compiled(sample_tree_features, sampler, seed)
        call_compiled(sample_leaf_features, sampler, 0, True, seed, 0)
        is_in_tree = sampler.tree_priorities == SELECTED
        assert is_in_tree.sum() == 10
        assert np.array_equal(sampler.leaf_priorities != EXCLUDED, is_in_tree)
        selections.append(sampler.leaf_priorities == SELECTED)
    assert (np.sum(selections, axis=1) == 3).all()
    assert np.mean(selections, axis=0) == pytest.approx(0.15, abs=0.04)


@pytest.mark.parametrize("seed", range(5))
def test_a_leaf_may_use_the_groups_that_contain_its_whole_path(seed, make_params, call_compiled):
    rng = np.random.default_rng(seed)
    is_member = rng.random((12, 128)) < 0.15  # (feature, group)
    groups = np.packbits(is_member, axis=1).view(np.int64)
    sampler = FeatureSampler(make_params(12, interaction_groups=groups), 1)
    path = []
    for leaf_index in range(5):
        call_compiled(sample_leaf_features, sampler, leaf_index, leaf_index == 0, seed, 0)
        expected = is_member[:, is_member[path].all(axis=0)].any(axis=1)
        assert np.array_equal(sampler.leaf_priorities == SELECTED, expected)
        path.append(rng.choice(np.flatnonzero(expected)))
        call_compiled(restrict_groups, sampler, leaf_index, leaf_index + 1, path[-1])
