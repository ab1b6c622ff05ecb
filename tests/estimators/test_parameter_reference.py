"""docs/parameters.md, `help()` and the signatures all agree with the parameter declarations."""

import inspect
import re
from pathlib import Path

import numpy as np
import pytest

import quickwood as qw
from quickwood.core.parameters import format_parameter_row, get_parameter_specs
from quickwood.data import infer_schema
from quickwood.estimators.auto.configs import generate_tree_configs
from quickwood.estimators.fit_context import FitContext, LabeledTable
from quickwood.estimators.params import SET_BY_PRESET, ParamOverrides, TunableParams
from quickwood.estimators.presets import BASE_CONFIG, PRESETS
from quickwood.features import FeaturePipeline

REFERENCE_TEXT = (Path(__file__).parents[2] / "docs/parameters.md").read_text()
ESTIMATOR_CLASSES = [
    qw.QuickwoodClassifier,
    qw.QuickwoodRegressor,
    qw.QuickwoodRanker,
    qw.AdaBoostClassifier,
    qw.AdaBoostRegressor,
]


def test_reference_tables_match_declarations():
    documented_rows = set()
    for table in re.findall(
        r"^\| Name \| Type .*\n.*\n((?:\|.*\n)+)", REFERENCE_TEXT, re.MULTILINE
    ):
        documented_rows.update(table.splitlines())
    expected_rows = {
        format_parameter_row(spec)
        for estimator_class in ESTIMATOR_CLASSES
        for spec in get_parameter_specs(estimator_class).values()
    }
    assert documented_rows == expected_rows


def test_reference_example_runs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    exec(re.search(r"```python\n(.*?)```", REFERENCE_TEXT, re.DOTALL)[1], {})


@pytest.mark.parametrize("estimator_class", ESTIMATOR_CLASSES)
def test_every_parameter_is_in_signature_and_docstring(estimator_class):
    specs = get_parameter_specs(estimator_class)
    signature_defaults = {
        name: parameter.default
        for name, parameter in inspect.signature(estimator_class).parameters.items()
    }
    assert signature_defaults == {name: spec.default for name, spec in specs.items()}
    assert estimator_class().get_params() == signature_defaults
    for name, spec in specs.items():
        assert spec.description
        assert f"\n{name} : {spec.type_name}, default=" in estimator_class.__doc__


def test_parameters_documented_as_set_by_preset_are_those_that_presets_assign():
    schema, table = infer_schema(np.zeros((3000, 1)))
    fit_context = FitContext(schema, LabeledTable(table, np.zeros(3000)), (), 3, ParamOverrides())
    pipeline = FeaturePipeline((0,), [], [], ())
    configs = [
        BASE_CONFIG,
        *(build_config(fit_context) for build_config in PRESETS.values()),
        *generate_tree_configs(fit_context, pipeline, 5.0, 0.1, allow_symmetric=True),
    ]
    specs = get_parameter_specs(TunableParams)
    assigned_names = {name for config in configs for name in config.to_dict() if name in specs}
    assert assigned_names == {name for name in specs if specs[name].none_means == SET_BY_PRESET}


def test_overrides_merge_like_dicts_and_reject_unknown_names():
    merged = ParamOverrides(max_leaves=8, growth="leafwise") | ParamOverrides(max_leaves=4)
    assert list(merged.to_dict().items()) == [("max_leaves", 4), ("growth", "leafwise")]
    assert merged.max_depth is None
    with pytest.raises(TypeError, match="num_leaves"):
        ParamOverrides(num_leaves=4)
