"""The base classes that add classification or regression methods to `TableEstimator`."""

from collections.abc import Iterator
from typing import Self

import numpy as np
from sklearn.base import ClassifierMixin, RegressorMixin

from quickwood.core.errors import InputError
from quickwood.data import LabelEncoder, TableLike, read_weights
from quickwood.data.multi_target import read_target_matrix, require_target_count
from quickwood.estimators.base import TableEstimator
from quickwood.estimators.fit_arguments import (
    ColumnArgument,
    FitArguments,
    encode_target,
    read_labeled_table,
)
from quickwood.estimators.interval_calibration import calibrate_intervals
from quickwood.estimators.interval_prediction import predict_intervals, require_uncensored_target
from quickwood.estimators.survival_scoring import compute_concordance, split_survival_target
from quickwood.estimators.table_model import OffsetArgument, select_middle_quantile


class TableClassifier(ClassifierMixin, TableEstimator):
    """Base class of the classifiers."""

    _is_classifier = True

    @property
    def _label_encoder(self) -> LabelEncoder:
        label_encoder = self._table_model.label_encoder
        assert label_encoder is not None
        return label_encoder

    @property
    def classes_(self) -> np.ndarray:
        """The class labels, in the order of the columns of `predict_proba`.

        For a multi-label target, one row with the two classes of each label.
        """
        classes, label_count = self._label_encoder.classes, len(self._table_model.target_names)
        return np.tile(classes, (label_count, 1)) if label_count else classes

    def predict_proba(self, X: TableLike, offset: OffsetArgument = None) -> np.ndarray:
        """Predict class probabilities.

        Parameters
        ----------
        X : table, array or path
            Rows with the training columns.
        offset : array-like, float or str, default=None
            Values to add to the margins, of the same shape, or the name of a column of `X`. The
            default is the column that `fit` was given by name, if any.

        Returns
        -------
        ndarray of shape (n_samples, n_classes)
            One column for each of `classes_`. For a multi-label target, each label's probability.
        """
        return self._table_model.predict(X, self._context, offset)

    def staged_predict_proba(self, X: TableLike) -> Iterator[np.ndarray]:
        """Yield the result of `predict_proba` after each boosting round.

        Parameters
        ----------
        X : table, array or path
            Rows with the training columns.

        Yields
        ------
        ndarray of shape (n_samples, n_classes)
        """
        return self._iterate_stages(X)

    def score(
        self, X: TableLike, y: ColumnArgument, sample_weight: ColumnArgument | None = None
    ) -> float:
        """Return the accuracy. A multi-label row is correct only if all its labels are.

        Parameters
        ----------
        X : table, array or path
            Rows with the training columns.
        y : array-like of shape (n_samples,) or str
            The true labels, or the name of a column of `X`.
        sample_weight : array-like of shape (n_samples,) or str, default=None
            The weight of each row, or the name of a column of `X`.

        Returns
        -------
        float
        """
        features, resolved = FitArguments(X, y, sample_weight).resolve_columns()
        if names := self._table_model.target_names:
            labels = read_target_matrix(resolved.y, names, is_binary=True)
            is_correct = ((self.predict_proba(features) > 0.5) == labels).all(axis=1)
        else:
            require_target_count(resolved.y, 1)
            predicted_codes = self._label_encoder.encode(self.predict(features))
            is_correct = predicted_codes == self._label_encoder.encode(resolved.y, strict=False)
        weight = read_weights(resolved.sample_weight, len(is_correct))
        return float(np.average(is_correct, weights=weight))


class TableRegressor(RegressorMixin, TableEstimator):
    """Base class of the regressors."""

    def predict_interval(
        self, X: TableLike, coverage: float = 0.9, offset: OffsetArgument = None
    ) -> np.ndarray:
        """Predict conformal intervals for the target, whose width depends on the row.

        Parameters
        ----------
        X : table, array or path
            Rows with the training columns.
        coverage : float, default=0.9
            The expected fraction of rows whose target is within its interval.
        offset : array-like, float or str, default=None
            As for `predict`.

        Returns
        -------
        ndarray of shape (n_samples, 2), or (n_samples, n_targets, 2) for several targets
            The lower and the upper bounds.

        Raises
        ------
        InputError
            If neither held-out rows, `eval_set` nor `calibrate_intervals` calibrated the model.
        """
        return predict_intervals(self._table_model, X, coverage, self._context, offset)

    def calibrate_intervals(
        self,
        X: TableLike,
        y: ColumnArgument,
        sample_weight: ColumnArgument | None = None,
        *,
        offset: ColumnArgument | None = None,
    ) -> Self:
        """Calibrate `predict_interval` on labeled rows. This does not change `predict`.

        Parameters
        ----------
        X : table, array or path
            Rows that did not train the model, and that resemble those to be predicted.
        y : array-like or str
            Their target, in any form that `fit` takes.
        sample_weight : array-like of shape (n_samples,) or str, default=None
            The weight of each row, or the name of a column of `X`.
        offset : array-like or str, default=None
            As for `predict`.

        Returns
        -------
        self
        """
        model, context = self._table_model, self._context
        require_uncensored_target(model)
        offset = model.offset_column if offset is None else offset
        rows = read_labeled_table(FitArguments(X, y, sample_weight, offset), model, context)
        self.model_ = calibrate_intervals(model, rows, context)
        return self

    def score(
        self,
        X: TableLike,
        y: ColumnArgument,
        sample_weight: ColumnArgument | None = None,
        *,
        event: ColumnArgument | None = None,
    ) -> float:
        """Return R²: its mean over several targets, or that of the middle of several quantiles.

        A survival model returns Harrell's concordance index instead.

        Parameters
        ----------
        X : table, array or path
            Rows with the training columns.
        y : array-like of shape (n_samples,) or str
            The true values, or the name of a column of `X`.
        sample_weight : array-like of shape (n_samples,) or str, default=None
            The weight of each row, or the name of a column of `X`.
        event : array-like of shape (n_samples,) or str, default=None
            A survival model's event indicators. The default is the column that `fit` used.

        Returns
        -------
        float
        """
        from sklearn.metrics import r2_score

        features, resolved = FitArguments(X, y, sample_weight).resolve_columns()
        weight = read_weights(resolved.sample_weight, features.row_count)
        model = self._table_model
        if model.survival_loss:
            _, target = split_survival_target(model, resolved.X, resolved.y, event)
            return compute_concordance(model, target, self.predict(features), weight)
        if event is not None:
            raise InputError("event needs a model with loss='cox' or 'aft'")
        names, predictions = model.target_names, self.predict(features)
        target = encode_target(resolved.y, None, names)
        if not names:
            predictions = select_middle_quantile(predictions)
        return r2_score(target, predictions, sample_weight=weight)
