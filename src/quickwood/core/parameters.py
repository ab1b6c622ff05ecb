"""Parameter declarations: dataclass fields with a default, a constraint and a description.

Validation, the Parameters section of `help()` and the tables in the documentation are all derived
from these declarations. The module does not import scikit-learn.
"""

import inspect
import re
import textwrap
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import MISSING, Field, dataclass, field, fields, replace
from os import PathLike
from types import NoneType, UnionType
from typing import Any, Self, TypeAliasType, Union, get_args, get_origin

from quickwood.core.errors import InputError
from quickwood.core.validation import Constraint, integer_in_range, one_of, validate_parameter

_METADATA_KEY = "parameter"
_DOCSTRING_WIDTH = 88
_SECTION_HEADER = re.compile(r"^\w[\w ]*\n-{3,}$", re.MULTILINE)
_TYPE_NAMES: dict[object, str] = {
    Callable: "callable",
    Collection: "list",
    Mapping: "dict",
    PathLike: "path",
    Sequence: "list",
}


@dataclass(frozen=True, kw_only=True)
class ParameterSpec:
    """The declaration of one parameter.

    Attributes
    ----------
    name : str
        The keyword.
    type_name : str
        The type as shown in the documentation, such as "int" or "str or callable".
    default : object
        The default value, or `dataclasses.MISSING` for a required parameter.
    description : str
        One or more complete sentences.
    constraint : Constraint or None
        The accepted values, or None if they can only be checked against the data.
    none_means : str or None
        The effective value when the parameter is None, such as "`0.1`" or "set by the preset".
    """

    name: str = ""
    type_name: str = ""
    default: object = field(default_factory=lambda: MISSING)
    description: str = ""
    constraint: Constraint | None = None
    none_means: str | None = None


def declare_parameter(
    default: object = MISSING,
    description: str = "",
    constraint: Constraint | None = None,
    *,
    type_name: str = "",
    none_means: str | None = None,
) -> Any:
    """Return a dataclass field that declares a parameter. See `ParameterSpec` for the arguments.

    `type_name` defaults to a rendering of the field's annotation.
    """
    spec = ParameterSpec(
        type_name=type_name, description=description, constraint=constraint, none_means=none_means
    )
    return field(default=default, metadata={_METADATA_KEY: (spec, None)})


def inherit_parameter(
    source: type,
    *,
    default: object = None,
    description: str = "",
    constraint: Constraint | None = None,
    type_name: str = "",
    none_means: str | None = None,
) -> Any:
    """Return a dataclass field that reuses the declaration of the same name in `source`.

    The other arguments override that declaration. The default is None, which is documented as
    the default of `source` unless `none_means` is given.
    """
    spec = ParameterSpec(
        type_name=type_name, description=description, constraint=constraint, none_means=none_means
    )
    return field(default=default, metadata={_METADATA_KEY: (spec, source)})


_SPECS_BY_CLASS: dict[type, dict[str, ParameterSpec]] = {}


def get_parameter_specs(cls: type) -> Mapping[str, ParameterSpec]:
    """Return the declarations of a dataclass's constructor parameters, keyed by name."""
    if cls not in _SPECS_BY_CLASS:
        _SPECS_BY_CLASS[cls] = {item.name: _resolve_spec(item) for item in fields(cls) if item.init}
    return _SPECS_BY_CLASS[cls]


def _resolve_spec(item: Field[object]) -> ParameterSpec:
    """Complete a field's declaration from its annotation and from the class it inherits from."""
    spec, source = item.metadata.get(_METADATA_KEY, (ParameterSpec(), None))
    if source is not None:
        inherited = get_parameter_specs(source)[item.name]
        inherited_default = None if inherited.default is None else _format_code(inherited.default)
        spec = ParameterSpec(
            type_name=spec.type_name or inherited.type_name,
            description=spec.description or inherited.description,
            constraint=spec.constraint or inherited.constraint,
            none_means=spec.none_means or inherited.none_means or inherited_default,
        )
    type_name = spec.type_name or _format_type(item.type)
    return replace(spec, name=item.name, type_name=type_name, default=item.default)


def validate_parameters(instance: object) -> None:
    """Raise InputError for the first parameter of a dataclass that violates its constraint.

    None is always accepted for a parameter whose default is None.
    """
    for spec in get_parameter_specs(type(instance)).values():
        value = getattr(instance, spec.name)
        if spec.constraint is not None and not (value is None and spec.default is None):
            validate_parameter(spec.name, value, spec.constraint)


def document_parameters[T: type](cls: T) -> T:
    """Insert a numpydoc Parameters section before the first section of a dataclass's docstring."""
    docstring = inspect.cleandoc(cls.__doc__ or "")
    first_section = _SECTION_HEADER.search(docstring)
    split_index = first_section.start() if first_section else len(docstring)
    entries = map(_format_docstring_entry, get_parameter_specs(cls).values())
    section = "\n".join(["Parameters", "----------", *entries])
    parts = (docstring[:split_index].rstrip(), section, docstring[split_index:])
    cls.__doc__ = "\n\n".join(filter(None, parts))
    return cls


def format_parameter_row(spec: ParameterSpec) -> str:
    """Return the Markdown table row with a parameter's name, type, default and description."""
    if spec.default is MISSING:
        default = "required"
    elif spec.default is None and spec.none_means:
        default = f"`None` ({spec.none_means})"
    else:
        default = _format_code(spec.default)
    return f"| `{spec.name}` | {spec.type_name} | {default} | {_describe_parameter(spec)} |"


def _format_docstring_entry(spec: ParameterSpec) -> str:
    header = f"{spec.name} : {spec.type_name}"
    if spec.default is not MISSING:
        header += f", default={_format_value(spec.default)}"
    text = _describe_parameter(spec)
    if spec.default is None and spec.none_means:
        text += f" If None: {spec.none_means}."
    return f"{header}\n{textwrap.indent(textwrap.fill(text, _DOCSTRING_WIDTH), '    ')}"


def _describe_parameter(spec: ParameterSpec) -> str:
    """Return the description, followed by the accepted values unless the type implies them."""
    if spec.constraint is None or spec.type_name == "bool":
        return spec.description
    return f"{spec.description} Must be {spec.constraint.description}."


def _format_value(value: object) -> str:
    return f'"{value}"' if isinstance(value, str) else repr(value)


def _format_code(value: object) -> str:
    return f"`{_format_value(value)}`"


def _format_type(annotation: object) -> str:
    """Render an annotation in numpydoc style, without None: "float or list", "str or path"."""
    if isinstance(annotation, TypeAliasType):
        try:
            return _format_type(annotation.__value__)
        except NameError:  # the alias refers to a type that is imported only for type checking
            return annotation.__name__
    origin = get_origin(annotation) or annotation
    if origin is UnionType or origin is Union:
        members = (member for member in get_args(annotation) if member is not NoneType)
        return " or ".join(dict.fromkeys(map(_format_type, members)))
    return _TYPE_NAMES.get(origin) or getattr(origin, "__name__", str(origin))


class ParameterMixin:
    """scikit-learn's parameter protocol for a dataclass, which makes `sklearn.base.clone` work.

    The constructor must store its arguments unchanged. Declare the dataclass with `repr=False`.
    """

    def get_params(self, deep: bool = True) -> dict[str, Any]:
        """Return the constructor parameters.

        Parameters
        ----------
        deep : bool, default=True
            Ignored, because no parameter is an estimator.

        Returns
        -------
        dict
            The value of each parameter, keyed by name.
        """
        return {name: getattr(self, name) for name in get_parameter_specs(type(self))}

    def set_params(self, **params: object) -> Self:
        """Set constructor parameters. They are validated by the next call of `fit`.

        Parameters
        ----------
        **params : object
            New values, keyed by parameter name.

        Returns
        -------
        self
        """
        specs = get_parameter_specs(type(self))
        for name in params:
            if name not in specs:
                raise InputError(
                    f"{type(self).__name__} has no parameter {name!r}; "
                    f"its parameters are {', '.join(specs)}"
                )
        for name, value in params.items():
            setattr(self, name, value)
        return self

    def __repr__(self) -> str:
        """Return a constructor call with the parameters that differ from their defaults."""
        arguments = [
            f"{name}={getattr(self, name)!r}"
            for name, spec in get_parameter_specs(type(self)).items()
            # Comparing text avoids the element-wise `==` of arrays.
            if repr(getattr(self, name)) != repr(spec.default)
        ]
        return f"{type(self).__name__}({', '.join(arguments)})"


@dataclass(frozen=True, kw_only=True)
class CommonParams:
    """Declarations that every model class reuses through `inherit_parameter`."""

    n_jobs: int | None = declare_parameter(
        None,
        "Number of threads. -1 uses every core within the container's CPU quota, -2 all but one.",
        none_means="all cores",
    )
    device: str = declare_parameter(
        "cpu", "The device that trains and evaluates trees.", one_of(("cpu", "cuda"))
    )
    random_state: int | None = declare_parameter(
        None, "Random seed. Fits are reproducible with or without one.", none_means="`0`"
    )
    verbose: int = declare_parameter(
        0,
        "If positive, print progress to standard error, with a bar in a terminal or a notebook.",
        integer_in_range(-1),
    )
    ray_workers: int | None = declare_parameter(
        None, "Number of Ray workers for distributed training.", none_means="train in this process"
    )
    checkpoint: str | PathLike[str] | None = declare_parameter(
        None, "Directory for checkpoints, from which an interrupted fit resumes."
    )
