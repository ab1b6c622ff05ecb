"""Tables with several rows per entity: detection, `validation_groups`, and both kinds of rows."""

import numpy as np
import pandas as pd
import pytest
from scipy import sparse
from sklearn.metrics import log_loss

import quickwood as qw
from quickwood.data import infer_schema
from quickwood.estimators.auto.holdout import create_group_holdouts
from quickwood.estimators.fit_context import FitContext, LabeledTable
from quickwood.estimators.params import ParamOverrides
from quickwood.features import CenteredTarget, TrainingFeatures, plan_features
from quickwood.features.crosses import CrossKeyBuilder
from quickwood.features.entities import create_entity_counter, find_repeated_entities

pytestmark = pytest.mark.filterwarnings("ignore:none of the .* values of column")

KNOWN_PATIENTS = np.arange(200)
UNSEEN_PATIENTS = np.arange(200, 2000)
TRAINING_PATIENTS = np.random.default_rng(0).permutation(np.repeat(KNOWN_PATIENTS, 10))


def make_visits(patients, identifier):
    """Return one row for each of `patients`, and the patient's diagnosis, which trait a affects.

    `identifier` selects what identifies a patient exactly: the traits, an id column, or nothing.
    """
    rng = np.random.default_rng(1)
    traits = rng.normal(size=(2000, 6))
    diagnoses = rng.random(2000) < 1 / (1 + np.exp(-1.5 * traits[:, 0]))
    rng = np.random.default_rng(len(patients))
    frame = pd.DataFrame(traits[patients], columns=list("abcdef"))
    if identifier == "rounded traits":
        frame = (3 * frame).round()
    elif identifier != "traits":
        frame += rng.normal(0, 0.02, frame.shape)
    if identifier == "string id":
        frame["patient"] = [f"p{index}" for index in patients]
    elif identifier == "integer id":
        frame["patient"] = patients + 10**9
    frame["pulse"] = rng.integers(60, 100, len(frame))
    frame["is_fasting"] = rng.integers(0, 2, len(frame))
    return frame, diagnoses[patients]


def compute_loss(model, patients, identifier):
    frame, labels = make_visits(patients, identifier)
    return log_loss(labels, model.predict_proba(frame))


@pytest.mark.parametrize(
    ("identifier", "params"),
    [
        ("traits", {"effort": 0.5}),
        ("rounded traits", {"effort": 0.3}),
        ("string id", {"n_estimators": 80}),
        ("integer id", {"effort": 0.3}),
    ],
)
def test_loss_is_low_for_known_and_unseen_entities(identifier, params, tmp_path):
    model = qw.QuickwoodClassifier(**params).fit(*make_visits(TRAINING_PATIENTS, identifier))
    assert model.n_estimators_ == params.get("n_estimators", model.n_estimators_)
    model.save(tmp_path / "model.qw")
    model = qw.load(tmp_path / "model.qw")
    assert compute_loss(model, KNOWN_PATIENTS, identifier) < 0.05
    assert compute_loss(model, UNSEEN_PATIENTS, identifier) < 0.67  # a constant has 0.693


def test_sparse_input_with_an_eval_set_of_unseen_entities():
    (X, y), (X_eval, y_eval) = (
        (sparse.csr_array(frame.to_numpy()), labels)
        for patients in (TRAINING_PATIENTS, UNSEEN_PATIENTS)
        for frame, labels in [make_visits(patients, "traits")]
    )
    model = qw.QuickwoodClassifier(effort=0.3).fit(X, y, eval_set=(X_eval, y_eval))
    loss = log_loss(y_eval, model.predict_proba(X_eval))
    assert loss == pytest.approx(model.history_["validation"].min())
    assert loss < 0.67
    assert log_loss(y, model.predict_proba(X)) < 0.1


@pytest.mark.parametrize("identifier", ["string id", "traits", "nothing"])
def test_validation_groups_prevent_overfitting_to_entities(identifier):
    frame, labels = make_visits(TRAINING_PATIENTS, identifier)
    groups = "patient" if "patient" in frame else TRAINING_PATIENTS
    model = qw.QuickwoodClassifier(effort=0.3).fit(frame, labels, validation_groups=groups)
    assert compute_loss(model, UNSEEN_PATIENTS, identifier) < 0.67
    if identifier != "nothing":
        assert compute_loss(model, KNOWN_PATIENTS, identifier) < 0.05


def test_few_validation_groups_keep_their_effects_and_unseen_ones_get_the_mean():
    rng = np.random.default_rng(0)
    sites = rng.integers(0, 4, 1000)
    frame = pd.DataFrame({"site": sites.astype(str), "x": rng.normal(size=1000)})
    target = 3 * frame["x"] + np.array([-2, -1, 1, 2])[sites] + rng.normal(0, 0.1, 1000)
    model = qw.QuickwoodRegressor(effort=0.3).fit(frame, target, validation_groups="site")
    predictions = model.predict(pd.DataFrame({"site": ["0", "3", "new"], "x": 0.0}))
    np.testing.assert_allclose(predictions, [-2, 2, 0], atol=0.7)


def test_distinct_validation_groups_disable_the_detection():
    frame, labels = make_visits(TRAINING_PATIENTS, "traits")
    model = qw.QuickwoodClassifier(effort=0.1)
    model.fit(frame, labels, validation_groups=np.arange(len(frame)))
    assert "entity_columns" not in model.settings_


def test_ids_that_target_encoding_handles_get_no_extra_trees():
    rng = np.random.default_rng(0)
    users, items = rng.integers(0, 300, (2, 4000))
    frame = pd.DataFrame({"user": users.astype(str), "item": items.astype(str)})
    margins = rng.normal(size=300)[users] + rng.normal(size=300)[items]
    labels = rng.random(4000) < 1 / (1 + np.exp(-margins))
    assert "entity_columns" not in qw.QuickwoodClassifier(effort=0.3).fit(frame, labels).settings_


def test_smooth_effects_of_discrete_numbers_are_not_entities():
    rng = np.random.default_rng(0)
    X = rng.integers(0, 80, (3000, 4)).astype(float)
    target = CenteredTarget.from_target(X[:, 0] + X[:, 1] + rng.normal(size=3000))
    assert find_repeated_entities(infer_schema(X)[1], target) is None


@pytest.mark.parametrize(
    ("known", "unseen"), [([0.1, 0.7, 0.0], [0.10001, 0.4]), ([2**24, 2**24 + 2], [2**24 + 1])]
)
def test_entity_counter_matches_only_training_values_and_their_float32(known, unseen):
    encoder = create_entity_counter(infer_schema(np.array(2 * known, float)[:, None])[1], 1)
    table = infer_schema(np.r_[known, np.float32(known), unseen][:, None])[1]
    counts = encoder.encode_rows(table, CrossKeyBuilder(table))[-1]
    assert counts.tolist() == [2] * 2 * len(known) + [0] * len(unseen)


def test_entity_order_never_encodes_a_row_from_its_own_entity():
    frame = pd.DataFrame({"clinic": (TRAINING_PATIENTS % 20).astype(str)})
    schema, table = infer_schema(frame)
    is_first_patient = TRAINING_PATIENTS == 0
    target = CenteredTarget(is_first_patient[:, None].astype(np.float32), np.ones(2000, np.float32))
    features = TrainingFeatures(table, plan_features(table, schema), target)
    lifts = features.with_entity_order(TRAINING_PATIENTS).build_matrix()[0]
    assert not lifts[is_first_patient].any()
    assert features.build_matrix()[0][is_first_patient].any()


def test_group_holdouts_split_no_group_and_keep_every_class_in_training():
    schema, table = infer_schema(np.zeros((2000, 1)))
    labels = np.where(TRAINING_PATIENTS == 7, 0, 1 + TRAINING_PATIENTS % 2)
    fit_context = FitContext(schema, LabeledTable(table, labels), (), 3, ParamOverrides())
    masks = create_group_holdouts(fit_context, TRAINING_PATIENTS)
    assert len(masks) == 3
    for mask in masks:
        assert not set(TRAINING_PATIENTS[mask]) & set(TRAINING_PATIENTS[~mask])
        assert set(labels[~mask]) == {0, 1, 2}
