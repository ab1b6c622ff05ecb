"""`quickwood import`."""

import json
from pathlib import Path
from typing import Annotated

from typer import Argument

from quickwood.cli.console import print_message
from quickwood.cli.options import declare_option
from quickwood.core.errors import InputError


def import_model_file(
    source: Annotated[
        Path, Argument(metavar="FILE", help="A model file of LightGBM, XGBoost or CatBoost.")
    ],
    output: Annotated[Path, declare_option("MODEL", "The model file to write.", "--output", "-o")],
    categories: Annotated[
        Path | None,
        declare_option(
            "FILE", "A JSON object with the categories of each column that has only codes."
        ),
    ] = None,
) -> None:
    """Convert a LightGBM, XGBoost or CatBoost model."""
    import quickwood
    from quickwood.cli.output import validate_output_path

    validate_output_path(output, source)
    try:
        categories_by_column = json.loads(categories.read_bytes()) if categories else None
    except ValueError as error:
        raise InputError(f"--categories {categories} is not valid JSON: {error}") from None
    model = quickwood.import_model(source, categories_by_column)
    model.save(output)
    print_message(
        f"Saved {output}: a {type(model).__name__} from {model.settings_['imported_from']}, with "
        f"{model.n_estimators_:,} rounds on {model.n_features_in_:,} columns"
    )
