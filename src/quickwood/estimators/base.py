"""The scikit-learn base classes: fitted attributes, prediction, explanation and saving."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from os import PathLike
from typing import TYPE_CHECKING, Any, ClassVar, Literal, Self

import numpy as np
from numpy.typing import DTypeLike
from sklearn.base import BaseEstimator, TransformerMixin
from sklearn.exceptions import NotFittedError
from sklearn.utils import Tags

from quickwood.core.errors import InputError
from quickwood.core.execution import ExecutionContext
from quickwood.core.parameters import (
    CommonParams,
    declare_parameter,
    inherit_parameter,
    validate_parameters,
)
from quickwood.core.progress_display import show_progress
from quickwood.data import ColumnSelection, TableLike
from quickwood.distributed import run_fit
from quickwood.estimators.fit_arguments import ColumnArgument, FitArguments
from quickwood.estimators.fit_context import FitContext, FitResult
from quickwood.estimators.fitting import CallbackArgument, build_fit_function
from quickwood.estimators.params import ParamOverrides
from quickwood.estimators.table_model import OffsetArgument, TableModel
from quickwood.explain.tables import (
    compute_table_interaction_values,
    compute_table_shap_values,
    explain_table,
)
from quickwood.model_api.drift import measure_drift
from quickwood.serialization import save_model

if TYPE_CHECKING:
    import onnx
    import shap
    from scipy import sparse


@dataclass(repr=False, eq=False, kw_only=True)
class TableEstimator(TransformerMixin, BaseEstimator):
    """Base class of the estimators. A subclass supplies `fit`, its parameters and its recipe."""

    categorical_features: ColumnSelection = declare_parameter(
        None,
        "Numeric columns to read as categorical: names, indices or a boolean mask.",
        type_name="list",
    )
    text_features: ColumnSelection = declare_parameter(
        None,
        "Columns to read as free text, besides the detected ones: names, indices or a "
        "boolean mask.",
        type_name="list",
    )
    embedding_features: ColumnSelection = declare_parameter(
        None,
        "Columns of lists to read as embeddings, besides the detected ones: names, indices or a "
        "boolean mask.",
        type_name="list",
    )
    time_features: ColumnSelection = declare_parameter(
        None,
        "Numeric columns to read as timestamps, such as epoch seconds: names, indices or a "
        "boolean mask.",
        type_name="list",
    )
    n_jobs: int | None = inherit_parameter(CommonParams)
    device: str = inherit_parameter(CommonParams, default="cpu")
    random_state: int | np.random.RandomState | None = inherit_parameter(
        CommonParams, type_name="int or RandomState"
    )
    verbose: int = inherit_parameter(CommonParams, default=0)

    _is_classifier: ClassVar[bool] = False

    if TYPE_CHECKING:

        def fit(self, X: TableLike, y: ColumnArgument) -> Self: ...

    def _collect_user_params(self) -> ParamOverrides:
        """Return the training parameters that the user set, under the engine's names."""
        raise NotImplementedError

    def _run_recipe(self, fit_context: FitContext) -> FitResult:
        """Choose the features and train the booster."""
        raise NotImplementedError

    def _fit(
        self,
        arguments: FitArguments,
        callbacks: CallbackArgument = (),
        init_model: "TableEstimator | None" = None,
    ) -> Self:
        validate_parameters(self)
        user_params = self._collect_user_params()
        if init_model is not None and not isinstance(init_model, TableEstimator):
            raise InputError(
                "init_model must be a fitted estimator, such as quickwood.load returns, "
                f"got {type(init_model).__name__}"
            )
        parameters = self.get_params(deep=False)
        fit_function = build_fit_function(
            arguments,
            self._run_recipe,
            parameters,
            user_params,
            is_classifier=self._is_classifier,
            callbacks=callbacks,
            init_model=None if init_model is None else init_model._table_model,
        )
        with show_progress(self.verbose):
            self.model_, self.timings_ = run_fit(
                fit_function,
                self.n_jobs,
                parameters.get("ray_workers"),
                parameters.get("checkpoint"),
                self.device,
            )
        return self

    @property
    def _table_model(self) -> TableModel:
        try:
            return self.model_
        except AttributeError:
            raise NotFittedError(
                f"this {type(self).__name__} is not fitted yet: call fit"
            ) from None

    @property
    def _context(self) -> ExecutionContext:
        return ExecutionContext.from_n_jobs(self.n_jobs, self.device)

    @property
    def n_features_in_(self) -> int:
        """Number of input columns."""
        return len(self._table_model.schema.names)

    @property
    def feature_names_in_(self) -> np.ndarray:
        """Names of the input columns. Defined only if all of them are strings."""
        schema = self._table_model.schema
        if not schema.has_names or not all(isinstance(name, str) for name in schema.names):
            raise AttributeError("feature_names_in_ is undefined: X had no string column names")
        return np.array(schema.names, dtype=object)

    @property
    def feature_importances_(self) -> np.ndarray:
        """Each input column's fraction of the total split gain, of shape (n_features_in_,)."""
        return self._table_model.compute_importances()

    @property
    def n_estimators_(self) -> int:
        """Number of boosting rounds in the model."""
        return self._table_model.booster.round_count

    @property
    def best_iteration_(self) -> int:
        """Number of rounds up to the best one on the last `eval_set`.

        It equals `n_estimators_` after early stopping, and without an `eval_set`.
        """
        return self.n_estimators_ - self._table_model.booster.rounds_after_best

    @property
    def settings_(self) -> dict[str, Any]:
        """The effective parameters: those that the user set and those that the preset chose."""
        return dict(self._table_model.settings)

    @property
    def history_(self) -> dict[str, np.ndarray]:
        """The metric after each round, keyed by evaluation set; several also by "set:metric"."""
        return dict(self._table_model.booster.eval_history)

    def predict(self, X: TableLike, offset: OffsetArgument = None) -> np.ndarray:
        """Predict class labels, target values or ranking scores.

        `loss="cox"` predicts the relative hazard, which is higher for an earlier event, and
        `loss="aft"` the median duration, in the unit of `y`.

        Parameters
        ----------
        X : table, array or path
            Rows with the training columns.
        offset : array-like, float or str, default=None
            Values to add to the margins, of the same shape, or the name of a column of `X`. The
            default is the column that `fit` was given by name, if any.

        Returns
        -------
        ndarray of shape (n_samples,) or (n_samples, n_outputs)
            Two-dimensional for several targets or quantiles.
        """
        model = self._table_model
        return model.decode_predictions(model.predict(X, self._context, offset))

    def predict_raw(self, X: TableLike, offset: OffsetArgument = None) -> np.ndarray:
        """Predict margins: the raw scores before the link function.

        Parameters
        ----------
        X : table, array or path
            Rows with the training columns.
        offset : array-like, float or str, default=None
            Values to add to the margins, of the same shape, or the name of a column of `X`. The
            default is the column that `fit` was given by name, if any.

        Returns
        -------
        ndarray of shape (n_samples,) or (n_samples, n_outputs)
            Two-dimensional for 3 or more classes, or for several targets or quantiles.
        """
        return self._table_model.predict_raw(X, self._context, offset)

    def staged_predict(self, X: TableLike) -> Iterator[np.ndarray]:
        """Yield the result of `predict` after each boosting round.

        Parameters
        ----------
        X : table, array or path
            Rows with the training columns.

        Yields
        ------
        ndarray of shape (n_samples,) or (n_samples, n_outputs)
        """
        return map(self._table_model.decode_predictions, self._iterate_stages(X))

    def apply(self, X: TableLike) -> np.ndarray:
        """Return the index of each row's leaf in each tree.

        Parameters
        ----------
        X : table, array or path
            Rows with the training columns.

        Returns
        -------
        ndarray of shape (n_samples, n_trees)
        """
        model, context = self._table_model, self._context
        return model.booster.predict_leaves(model.transform(X, context), context)

    def shap_values(self, X: TableLike) -> np.ndarray:
        """Return each input column's contribution to `predict_raw`, by TreeSHAP.

        Parameters
        ----------
        X : table, array or path
            Rows with the training columns.

        Returns
        -------
        ndarray of shape (n_samples, n_features_in_ + 1)
            The last column is the expected value, plus the row's value in the offset column of
            `fit`. With several outputs the shape is (n_samples, n_outputs, n_features_in_ + 1).
        """
        context = self._context
        return compute_table_shap_values(self._table_model, X, context)

    def shap_interaction_values(self, X: TableLike) -> np.ndarray:
        """Return each pair of input columns' contribution to `predict_raw`, by TreeSHAP.

        Parameters
        ----------
        X : table, array or path
            Rows with the training columns.

        Returns
        -------
        ndarray of shape (n_samples, n_features_in_, n_features_in_)
            Symmetric matrices with the main effects on the diagonal, as in the shap package. Their
            rows sum to `shap_values`. Several outputs add a last axis of length n_outputs.

        Raises
        ------
        InputError
            If the result would take more than half of the memory.
        """
        return compute_table_interaction_values(self._table_model, X, self._context)

    def explain(self, X: TableLike) -> "shap.Explanation":
        """Return `shap_values` in the form that the plots of the shap package take.

        Parameters
        ----------
        X : table, array or path
            Rows with the training columns.

        Returns
        -------
        shap.Explanation
        """
        return explain_table(self._table_model, X, self._context)

    def transform(self, X: TableLike) -> "np.ndarray | sparse.sparray":
        """Return the feature matrix that the trees read.

        Parameters
        ----------
        X : table, array or path
            Rows that were not used for training.

        Returns
        -------
        ndarray or sparse matrix of shape (n_samples, len(get_feature_names_out()))
            Sparse if `X` is sparse.
        """
        matrix = self._table_model.transform(X, self._context)
        return np.column_stack(matrix) if isinstance(matrix, list) else matrix.copy()

    def fit_transform(
        self, X: TableLike, y: ColumnArgument, **fit_params: object
    ) -> "np.ndarray | sparse.sparray":
        """Fit, then transform `X`. scikit-learn requires this of a class with `transform`.

        Parameters
        ----------
        X, y, **fit_params
            As for `fit`.

        Returns
        -------
        ndarray or sparse matrix of shape (n_samples, len(get_feature_names_out()))

        Raises
        ------
        InputError
            If the model uses target encoding, which would leak the labels of `X`.
        """
        self.fit(X, y, **fit_params)
        if self._table_model.pipeline.target_encoders:
            raise InputError(
                "fit_transform would leak the training labels through target encoding: "
                "call fit, then transform other rows"
            )
        return self.transform(X)

    def get_feature_names_out(self, input_features: Sequence[str] | None = None) -> np.ndarray:
        """Return the names of the columns of `transform`.

        Parameters
        ----------
        input_features : list of str, default=None
            Ignored; scikit-learn passes it.

        Returns
        -------
        ndarray of str objects
        """
        return np.array(self._table_model.pipeline.names, dtype=object)

    def measure_drift(self, rows: TableLike, reference: TableLike | None = None) -> dict[str, Any]:
        """Measure how far each column, and the scores, have shifted since training.

        Parameters
        ----------
        rows : table or path
            Recent rows. They need no labels.
        reference : table or path, default=None
            Earlier rows to compare with, instead of the profile that `fit` saved.

        Returns
        -------
        drift : dict
            "columns" and "scores" list each one's population stability index ("psi") and whether
            it "drifted", with missing and unseen rates or with means. "drifted" is true if any did.
        """
        return measure_drift(self, rows, reference)

    def to_onnx(
        self,
        path: str | PathLike[str] | None = None,
        dtype: DTypeLike = "float64",
        *,
        inputs: Literal["matrix", "columns"] = "matrix",
    ) -> "onnx.ModelProto":
        """Export the model to ONNX.

        Parameters
        ----------
        path : str or path, default=None
            If given, the file to write.
        dtype : {"float64", "float32"}, default="float64"
            The type of the graph's numeric inputs.
        inputs : {"matrix", "columns"}, default="matrix"
            With "columns", the graph has a named input for each raw column and computes every
            feature, so serving needs no Python. With "matrix", it has one input: the columns if
            all are numeric, and otherwise the output of `transform`.

        Returns
        -------
        onnx.ModelProto
        """
        from quickwood.export import export_table_model

        return export_table_model(self._table_model, path, dtype, inputs)

    def save(self, path: str | PathLike[str]) -> None:
        """Write the model to a file that `quickwood.load` reads.

        Parameters
        ----------
        path : str or path
            The file to write. An existing file is replaced atomically.
        """
        save_model(path, self._get_model_kind(), self._table_model)

    @classmethod
    def _get_model_kind(cls) -> str:
        """Return the name of this class or, for a user's subclass, of its Quickwood base class."""
        base = next(base for base in cls.__mro__ if base.__module__.startswith("quickwood."))
        return base.__name__

    @classmethod
    def _from_record(cls, record: TableModel) -> Self:
        estimator = cls(**record.parameters)
        estimator.model_ = record
        estimator.timings_ = {}
        return estimator

    def _iterate_stages(self, X: TableLike) -> Iterator[np.ndarray]:
        """Yield the predicted values or probabilities after each round."""
        model, context = self._table_model, self._context
        return map(model.apply_link, model.staged_predict_raw(X, context))

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = True
        tags.input_tags.sparse = True
        tags.input_tags.string = True
        return tags
