"""The AdaBoost estimators, with scikit-learn's parameter names."""

from dataclasses import dataclass
from typing import Self, override

import numpy as np

from quickwood.boosting.params import BoostingParams
from quickwood.core.parameters import declare_parameter, document_parameters, get_parameter_specs
from quickwood.data import TableLike
from quickwood.estimators.base import TableEstimator
from quickwood.estimators.fit_arguments import ColumnArgument, FitArguments
from quickwood.estimators.fit_context import FitContext, FitResult
from quickwood.estimators.params import ParamOverrides, allow_unlimited, inherit_from_engine
from quickwood.estimators.presets import fit_adaboost
from quickwood.estimators.task_bases import TableClassifier, TableRegressor

_DEPTH_DESCRIPTION = "Maximum tree depth."
_LOSS_SPEC = get_parameter_specs(BoostingParams)["adaboost_loss"]


@dataclass(repr=False, eq=False, kw_only=True)
class BaseAdaBoost(TableEstimator):
    """Base class of the AdaBoost estimators."""

    n_estimators: int = inherit_from_engine(default=50, description="Maximum number of trees.")
    learning_rate: float = inherit_from_engine(
        default=1.0, description="Multiplier of each tree's weight."
    )
    max_depth: int | None = declare_parameter(1, _DEPTH_DESCRIPTION, allow_unlimited("max_depth"))

    def fit(
        self, X: TableLike, y: ColumnArgument, sample_weight: ColumnArgument | None = None
    ) -> Self:
        """Train the model.

        Parameters
        ----------
        X : table, array or path
            The training rows.
        y : array-like of shape (n_samples,) or str
            The target, or the name of a column of `X`.
        sample_weight : array-like of shape (n_samples,) or str, default=None
            The weight of each row, or the name of a column of `X`.

        Returns
        -------
        self
        """
        return self._fit(FitArguments(X, y, sample_weight))

    @override
    def _collect_user_params(self) -> ParamOverrides:
        return ParamOverrides(
            n_estimators=self.n_estimators,
            learning_rate=self.learning_rate,
            max_depth=self.max_depth,
        )

    @override
    def _run_recipe(self, fit_context: FitContext) -> FitResult:
        return fit_adaboost(fit_context)


@document_parameters
@dataclass(repr=False, eq=False, kw_only=True)
class AdaBoostClassifier(TableClassifier, BaseAdaBoost):
    """AdaBoost (SAMME): a weighted vote of trees, each fitted with more weight on earlier errors.

    See Also
    --------
    QuickwoodClassifier : Lists the fitted attributes, which are the same.
    """

    @override
    def _collect_user_params(self) -> ParamOverrides:
        return super()._collect_user_params() | ParamOverrides(loss="log_loss")

    def decision_function(self, X: TableLike) -> np.ndarray:
        """Return the weighted vote, on scikit-learn's scale.

        Parameters
        ----------
        X : table, array or path
            Rows with the training columns.

        Returns
        -------
        ndarray of shape (n_samples,) for two classes, or else (n_samples, n_classes)
        """
        return self.predict_raw(X) * (len(self.classes_) - 1)


@document_parameters
@dataclass(repr=False, eq=False, kw_only=True)
class AdaBoostRegressor(TableRegressor, BaseAdaBoost):
    """AdaBoost.R2: the weighted median of trees, each fitted with more weight on earlier errors.

    See Also
    --------
    QuickwoodRegressor : Lists the fitted attributes, which are the same.
    """

    max_depth: int | None = declare_parameter(3, _DEPTH_DESCRIPTION, allow_unlimited("max_depth"))
    loss: str = declare_parameter(_LOSS_SPEC.default, _LOSS_SPEC.description, _LOSS_SPEC.constraint)

    @override
    def _collect_user_params(self) -> ParamOverrides:
        return super()._collect_user_params() | ParamOverrides(adaboost_loss=self.loss)
