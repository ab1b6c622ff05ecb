"""`quickwood inspect`."""

from typing import TYPE_CHECKING, Annotated

from typer import Option

from quickwood.cli.display import print_json, print_sections
from quickwood.cli.options import JsonOption, ModelArgument, OutputOption
from quickwood.core.errors import InputError

if TYPE_CHECKING:
    from quickwood.report.description import ModelDescription


def inspect_model(
    model_path: ModelArgument,
    as_json: JsonOption = False,
    trees: Annotated[
        bool, Option("--trees", help="Write every split and leaf as a table instead.")
    ] = False,
    output: OutputOption = None,
) -> None:
    """Show a model's columns, settings, size and training history."""
    if (as_json and trees) or (output and not trees):
        raise InputError("-o requires --trees, and --trees cannot be combined with --json")
    from quickwood.cli.output import output_table, validate_output_path
    from quickwood.model_api import load_fitted_model
    from quickwood.report.description import describe_model
    from quickwood.report.trees import tree_table

    validate_output_path(output, model_path)
    model = load_fitted_model(model_path)
    if trees:
        output_table(tree_table(model), output)
        return
    description = {"kind": model.kind, "bytes": model_path.stat().st_size} | describe_model(model)
    (print_json if as_json else _print_description)(description)


def _print_description(description: "ModelDescription") -> None:
    from quickwood.report.formatting import format_value

    sections = {
        name: format_value(value) if isinstance(value, int) else value
        for name, value in description.items()
    }
    sections["settings"] = [
        {"setting": name, "value": format_value(value)}
        for name, value in description["settings"].items()
    ]
    if "classes" in description:
        sections["classes"] = ", ".join(description["classes"])
    print_sections(sections)
