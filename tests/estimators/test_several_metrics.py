"""A list in `eval_metric`, and `best_iteration_`."""

import numpy as np
import pytest
from sklearn.metrics import get_scorer, log_loss, roc_auc_score

import quickwood as qw

rng = np.random.default_rng(0)
X = rng.normal(size=(900, 4))
Y = np.where(X[:, 0] + X[:, 1] * X[:, 2] + rng.normal(size=900) > 0, "yes", "no")
TRAIN, VALIDATION = (X[:500], Y[:500]), (X[500:], Y[500:])


def create_model(**params):
    return qw.QuickwoodClassifier(**{"preset": "xgboost", "max_depth": 3, "n_jobs": 1} | params)


def test_every_metric_is_recorded_for_every_set_and_saved(tmp_path, capsys):
    results = []
    model = create_model(
        eval_metric=["log_loss", "auc", get_scorer("accuracy")], n_estimators=10, verbose=1
    )
    model.fit(*TRAIN, eval_set=[TRAIN, VALIDATION], callbacks=results.append).save(
        tmp_path / "model.qw"
    )
    history = qw.load(tmp_path / "model.qw").history_
    for name, (rows, labels) in (("validation", TRAIN), ("validation_2", VALIDATION)):
        stages = [probabilities[:, 1] for probabilities in model.staged_predict_proba(rows)]
        for key, compute in (
            (name, log_loss),
            (f"{name}:log_loss", log_loss),
            (f"{name}:auc", roc_auc_score),
        ):
            np.testing.assert_allclose(history[key], [compute(labels, stage) for stage in stages])
        assert history[f"{name}:accuracy_score"][-1] == model.score(rows, labels)
    assert results[-1].scores_by_metric["auc"]["validation_2"] == history["validation_2:auc"][-1]
    assert "; auc: validation " in capsys.readouterr().err


def test_first_metric_decides_early_stopping():
    def count_rounds(eval_metric):
        model = create_model(eval_metric=eval_metric, early_stopping_rounds=10)
        return model.fit(*TRAIN, eval_set=VALIDATION).n_estimators_

    assert count_rounds(["error_rate", "log_loss"]) == count_rounds("error_rate")
    assert count_rounds(["log_loss", "error_rate"]) == count_rounds("log_loss")
    assert count_rounds("log_loss") != count_rounds("error_rate")


def test_default_recipe_records_all_metrics_on_its_holdout():
    metrics = ["auc", lambda y, p: np.abs(y - p).mean(), lambda y, p: np.abs(y - p).max()]
    model = qw.QuickwoodClassifier(eval_metric=metrics, effort=0.5, n_jobs=1).fit(X[:100], Y[:100])
    assert list(model.history_) == [
        "held_out",
        "held_out:auc",
        "held_out:<lambda>",
        "held_out:<lambda>_2",
    ]
    assert model.best_iteration_ == model.n_estimators_


def test_best_iteration_is_the_best_round_with_and_without_early_stopping(tmp_path):
    model = create_model(eval_metric="auc").fit(*TRAIN, eval_set=VALIDATION)
    assert model.best_iteration_ == model.history_["validation"].argmax() + 1 < model.n_estimators_
    model.save(tmp_path / "model.qw")
    assert qw.load(tmp_path / "model.qw").best_iteration_ == model.best_iteration_
    stopped = create_model(eval_metric="auc", early_stopping_rounds=100).fit(
        *TRAIN, eval_set=VALIDATION
    )
    assert stopped.best_iteration_ == stopped.n_estimators_ == model.best_iteration_


def test_best_iteration_counts_the_rounds_of_init_model():
    initial = create_model(n_estimators=3, eval_metric=["log_loss", roc_auc_score]).fit(*TRAIN)
    model = create_model(n_estimators=50).fit(*TRAIN, eval_set=VALIDATION, init_model=initial)
    assert model.best_iteration_ == 3 + model.history_["validation"].argmin() + 1 < 53


@pytest.mark.parametrize("eval_metric", [[], ["auc", 3], ["auc", "unknown"], 3])
def test_invalid_metric_list_is_rejected(eval_metric):
    with pytest.raises(qw.InputError, match="eval_metric must be"):
        create_model(eval_metric=eval_metric).fit(*TRAIN, eval_set=VALIDATION)
