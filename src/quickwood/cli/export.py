"""`quickwood export`."""

from pathlib import Path
from typing import Annotated

from quickwood.cli.console import print_message
from quickwood.cli.options import ModelArgument, declare_option
from quickwood.core.errors import InputError


def export_model(
    model_path: ModelArgument,
    output: Annotated[Path, declare_option("FILE", "The ONNX file to write.", "--output", "-o")],
    dtype: Annotated[
        str,
        declare_option("TYPE", "The type of numeric inputs, float64 or float32. Default: float64."),
    ] = "float64",
    inputs: Annotated[
        str,
        declare_option(
            "FORM",
            "`columns` for a named input for each raw column of an estimator, with every feature "
            "computed in the graph, or `matrix` for one input. Default: matrix.",
        ),
    ] = "matrix",
    outcome: Annotated[
        str | None,
        declare_option("COLUMN", "The outcome of a click model to export. Default: the first."),
    ] = None,
) -> None:
    """Export a model to ONNX."""
    import quickwood
    from quickwood.cli.output import validate_output_path
    from quickwood.core.validation import one_of, validate_parameter

    validate_parameter("--inputs", inputs, one_of(("matrix", "columns")))
    validate_output_path(output, model_path)
    model = quickwood.load(model_path)
    is_estimator = not isinstance(model, quickwood.ClickModel | quickwood.Recommender)
    options = {"inputs": inputs} if is_estimator else {}
    if inputs == "columns" and not is_estimator:
        raise InputError(
            f"--inputs columns requires an estimator, got a {type(model).__name__}, whose features "
            "depend on event history: serve it with `quickwood serve`"
        )
    if outcome is not None:
        if not isinstance(model, quickwood.ClickModel):
            raise InputError(f"--outcome requires a ClickModel, got a {type(model).__name__}")
        options["outcome"] = outcome
    graph_inputs = model.to_onnx(output, dtype, **options).graph.input
    if inputs == "columns":
        print_message(
            f"Saved {output}. It has {len(graph_inputs):,} named inputs, which its metadata entry "
            "`inputs` describes"
        )
        return
    name, shape = graph_inputs[0].name, graph_inputs[0].type.tensor_type.shape
    source = "those of the training table" if name == "X" else "the output of `transform`"
    if is_estimator and name != "X":
        source += ". With `--inputs columns`, the graph reads the raw columns instead"
    print_message(
        f"Saved {output}. Its input {name!r} has {shape.dim[1].dim_value:,} {dtype} columns: "
        f"{source}"
    )
