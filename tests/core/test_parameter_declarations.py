"""Parameter declarations: validation, generated documentation and scikit-learn's protocol."""

import inspect
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass

import numpy as np
import pytest
from sklearn.base import clone

from quickwood.core.errors import InputError
from quickwood.core.parameters import (
    ParameterMixin,
    declare_parameter,
    document_parameters,
    format_parameter_row,
    get_parameter_specs,
    inherit_parameter,
    validate_parameters,
)
from quickwood.core.validation import integer_in_range


@dataclass
class SourceParams:
    max_bins: int = declare_parameter(255, "Number of bins.", integer_in_range(2, 255))


@document_parameters
@dataclass(eq=False, repr=False)
class ExampleModel(ParameterMixin):
    """Summary line.

    Attributes
    ----------
    score_ : float
    """

    target: str = declare_parameter(description="Label column.")
    _: KW_ONLY
    depth: int = declare_parameter(3, "Tree depth.", integer_in_range(1))
    levels: float | Sequence[float] = declare_parameter(0.5, "Quantile levels.")
    max_bins: int | None = inherit_parameter(SourceParams)


def test_signature_has_keyword_parameters_with_declared_defaults():
    parameters = inspect.signature(ExampleModel).parameters
    assert list(parameters) == ["target", "depth", "levels", "max_bins"]
    assert parameters["target"].default is inspect.Parameter.empty
    assert parameters["depth"].default == 3
    assert parameters["max_bins"].default is None


@pytest.mark.parametrize(("name", "value"), [("depth", 0), ("depth", None), ("max_bins", 300)])
def test_validation_error_names_parameter_and_value(name, value):
    validate_parameters(ExampleModel("y"))
    with pytest.raises(InputError, match=f"{name} must be .*{value}"):
        validate_parameters(ExampleModel("y", **{name: value}))


def test_parameters_section_is_inserted_before_other_sections():
    docstring = inspect.getdoc(ExampleModel)
    assert docstring.startswith("Summary line.\n\nParameters\n----------\ntarget : str\n")
    assert "levels : float or list, default=0.5\n    Quantile levels.\n" in docstring
    assert "from 2 to 255. If None: `255`.\n\nAttributes\n" in docstring


def test_table_row_shows_required_and_inherited_defaults():
    specs = get_parameter_specs(ExampleModel)
    assert format_parameter_row(specs["target"]) == "| `target` | str | required | Label column. |"
    assert "| int | `None` (`255`) | Number of bins." in format_parameter_row(specs["max_bins"])


def test_clone_copies_parameters():
    model = ExampleModel("y").set_params(depth=5)
    assert clone(model).get_params() == {"target": "y", "depth": 5, "levels": 0.5, "max_bins": None}


def test_set_params_rejects_unknown_name_without_changing_the_model():
    model = ExampleModel("y")
    with pytest.raises(InputError, match="no parameter 'dept'"):
        model.set_params(depth=5, dept=5)
    assert model.depth == 3


def test_repr_omits_default_values():
    model = ExampleModel("y", levels=np.array([0.1, 0.9]))
    assert repr(model) == "ExampleModel(target='y', levels=array([0.1, 0.9]))"
