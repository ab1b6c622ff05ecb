"""The choice of the `FittedModel` class for an estimator's record."""

from __future__ import annotations

from typing import TYPE_CHECKING

from quickwood.estimators.fitted_model import FittedTableModel
from quickwood.estimators.fitted_multi_target import FittedMultiTargetModel
from quickwood.estimators.fitted_survival import FittedSurvivalModel
from quickwood.estimators.table_model import TableModel

if TYPE_CHECKING:
    from quickwood.estimators.base import TableEstimator


class FittedTableModelFactory:
    """The `FittedModelFactory` of all estimators."""

    @staticmethod
    def from_record(
        kind: str, record: TableModel, n_jobs: int | None, device: str = "cpu"
    ) -> FittedTableModel:
        if record.survival_loss:
            return FittedSurvivalModel(kind, record, n_jobs, device)
        model_class = FittedMultiTargetModel if record.target_names else FittedTableModel
        return model_class(kind, record, n_jobs, device)

    @classmethod
    def from_model(cls, kind: str, model: TableEstimator) -> FittedTableModel:
        return cls.from_record(kind, model._table_model, model.n_jobs, model.device)
