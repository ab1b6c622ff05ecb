"""Conversion of labels, targets, weights and groups."""

import numpy as np
import pandas as pd
import polars as pl
import pytest

from quickwood import InputError
from quickwood.data import (
    fit_label_encoder,
    read_binary_target,
    read_groups,
    read_numeric_target,
    read_weights,
    split_target,
)


@pytest.mark.parametrize(
    "container", [list, tuple, np.array, pd.Series, pd.Index, pl.Series, pd.Categorical]
)
@pytest.mark.parametrize(
    "classes", [[1, 2], [-1, 1], ["no", "yes"], [False, True], [2**62, 2**62 + 1], [0.0, 1.0]]
)
def test_label_encoding_does_not_depend_on_the_container(classes, container):
    negative, positive = classes
    encoder, codes = fit_label_encoder(container([positive, negative, positive]))
    assert encoder.classes.tolist() == classes
    assert codes.tolist() == [1, 0, 1]
    assert encoder.encode([positive, positive]).tolist() == [1, 1]
    assert encoder.encode([str(negative)]).tolist() == [0]


def test_unseen_label_error_names_the_label():
    encoder, _ = fit_label_encoder(["cat", "dog", "eel"])
    with pytest.raises(InputError, match="'fox' is not one of the classes"):
        encoder.encode(["cat", "fox"])


def test_constant_target_has_one_class():
    encoder, codes = fit_label_encoder(np.array([4, 4]))
    assert encoder.classes.tolist() == [4]
    assert codes.tolist() == [0, 0]


@pytest.mark.parametrize(
    "read_target", [fit_label_encoder, read_numeric_target, read_binary_target]
)
@pytest.mark.parametrize("y", [[1, None], np.array([1, np.nan]), [1.0, np.inf]])
def test_non_finite_target_error_names_the_row(read_target, y):
    with pytest.raises(InputError, match="in row 2"):
        read_target(y)


def test_label_encoder_rejects_a_continuous_target():
    with pytest.raises(InputError, match="needs a regressor"):
        fit_label_encoder([0.5, 1.0])


@pytest.mark.parametrize("y", [[1, 0], [1, -1], [True, False], ["Yes", "no"], ["1", "0"]])
def test_binary_target_accepts_numbers_booleans_and_strings(y):
    assert read_binary_target(y).tolist() == [1, 0]


def test_binary_target_rejects_other_values():
    with pytest.raises(InputError, match="got 2"):
        read_binary_target([1, 2])


def test_split_target_accepts_a_column_name_and_validates_the_length_of_values():
    features, y = split_target({"x": [1, 2], "y": [3, 4]}, "y")
    assert features.names == ["x"]
    assert read_numeric_target(y).tolist() == [3, 4]
    with pytest.raises(InputError, match="1 values for 2 rows"):
        split_target({"x": [1, 2]}, [1])


@pytest.mark.parametrize("weights", [[1, -1], [0, 0], [1, np.nan], [1], [[1, 1], [1, 1]]])
def test_invalid_weights_raise_input_error(weights):
    with pytest.raises(InputError, match="sample_weight"):
        read_weights(weights, 2)


def test_weights_may_be_zero_or_large():
    assert read_weights([0, 1e6], 2).tolist() == [0, 1e6]


def test_groups_are_numbered_in_ascending_id_order():
    assert read_groups(["q2", "q1", "q2"]).tolist() == [1, 0, 1]
