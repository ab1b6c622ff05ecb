"""Concurrent training of the recipe's boosters."""

import numpy as np
import pytest

from quickwood.core.errors import InputError
from quickwood.core.execution import ExecutionContext
from quickwood.core.progress import report_progress
from quickwood.data import infer_schema
from quickwood.estimators.auto.concurrency import run_concurrently
from quickwood.estimators.fit_context import FitContext, LabeledTable
from quickwood.estimators.params import ParamOverrides


def test_error_in_one_task_cancels_the_others():
    def run_task(loops_forever, context):
        while loops_forever:
            report_progress("growing trees")
        raise InputError("the first task failed")

    schema, table = infer_schema(np.zeros((1, 1)))
    train_set = LabeledTable(table, np.zeros(1))
    fit_context = FitContext(
        schema, train_set, (), 0, ParamOverrides(), execution=ExecutionContext(2)
    )
    with pytest.raises(InputError, match="first task"):
        run_concurrently("stage", run_task, [False, True], fit_context)
