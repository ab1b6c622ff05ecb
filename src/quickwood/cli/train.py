"""`quickwood train`."""

from pathlib import Path
from time import perf_counter
from typing import TYPE_CHECKING, Annotated, Any

from quickwood.cli import options
from quickwood.cli.console import print_message, show_progress_bar
from quickwood.cli.options import declare_option
from quickwood.core.errors import InputError
from quickwood.core.progress import report_progress

if TYPE_CHECKING:
    from quickwood.core.execution import ExecutionContext
    from quickwood.data import RawTable, Schema
    from quickwood.data.io import FileOptions
    from quickwood.model_api import FittedModel

_MAX_PRINTED_NUMERIC_COLUMNS = 60


@options.add_file_options
def train_model(
    data_paths: options.DataArgument,
    output: Annotated[Path, declare_option("FILE", "The model file to write.", "--output", "-o")],
    targets: Annotated[
        list[str] | None,
        declare_option("COLUMN", "The column to predict. Repeatable.", "--target"),
    ] = None,
    time: Annotated[str | None, declare_option("COLUMN", "The event time column.")] = None,
    user: Annotated[str | None, declare_option("COLUMN", "The user id column.")] = None,
    item: Annotated[str | None, declare_option("COLUMN", "The item id column.")] = None,
    users: options.UsersOption = None,
    items: options.ItemsOption = None,
    users_time: Annotated[
        str | None, declare_option("COLUMN", "Click model: the start time of each row of --users.")
    ] = None,
    items_time: Annotated[
        str | None, declare_option("COLUMN", "Click model: the start time of each row of --items.")
    ] = None,
    position: Annotated[
        str | None, declare_option("COLUMN", "Click model: the display position column.")
    ] = None,
    group: Annotated[str | None, declare_option("COLUMN", "Ranker: the query id column.")] = None,
    event: options.EventOption = None,
    weight: Annotated[str | None, declare_option("COLUMN", "The sample weight column.")] = None,
    offset: Annotated[
        str | None, declare_option("COLUMN", "A column that is added to the raw score.")
    ] = None,
    validation_groups: Annotated[
        str | None, declare_option("COLUMN", "The entity ids to validate by. Default: detected.")
    ] = None,
    event_id: Annotated[
        str | None, declare_option("COLUMN", "The event id column, which identifies duplicates.")
    ] = None,
    rating: Annotated[
        str | None, declare_option("COLUMN", "Recommender: the ratings. Low ones are dislikes.")
    ] = None,
    event_type: Annotated[
        str | None, declare_option("COLUMN", "Recommender: the event type, such as view or buy.")
    ] = None,
    event_weight: Annotated[
        list[str] | None,
        declare_option("TYPE=WEIGHT", "Recommender: the weight of an event type. Repeatable."),
    ] = None,
    categorical: Annotated[
        list[str] | None, declare_option("COLUMN", "A numeric column of categories. Repeatable.")
    ] = None,
    text_columns: Annotated[
        list[str] | None,
        declare_option(
            "COLUMN", "A column of free text that is not detected. Repeatable.", "--text"
        ),
    ] = None,
    embedding: Annotated[
        list[str] | None,
        declare_option("COLUMN", "A column of vectors that is not detected. Repeatable."),
    ] = None,
    ignore: Annotated[
        list[str] | None, declare_option("COLUMN", "A column to exclude. Repeatable.")
    ] = None,
    task: Annotated[
        str | None,
        declare_option("TASK", "click, recommend, classify, regress or rank. Default: inferred."),
    ] = None,
    label_delay: Annotated[
        list[str] | None,
        declare_option(
            "[TARGET=]DURATION",
            "Click model: the time until a label is final, such as 30m or purchase=7d. Repeatable.",
        ),
    ] = None,
    keep_negatives: Annotated[
        float | None, declare_option("FRACTION", "Click model: negatives that the trees use.")
    ] = None,
    negative_sampling_rate: Annotated[
        float | None, declare_option("FRACTION", "Click model: negatives that DATA has kept.")
    ] = None,
    monotone: Annotated[
        list[str] | None,
        declare_option(
            "COLUMN=1|-1", "Predictions never fall (1) or rise (-1) with it. Repeatable."
        ),
    ] = None,
    eval_set: Annotated[
        Path | None, declare_option("FILE", "Validation rows, or later events, for early stopping.")
    ] = None,
    eval_metrics: Annotated[
        list[str] | None,
        declare_option(
            "NAME", "A metric to record; the first stops training. Repeatable.", "--eval-metric"
        ),
    ] = None,
    init_model: Annotated[
        Path | None, declare_option("MODEL", "The model to continue training.")
    ] = None,
    time_limit: Annotated[
        float | None,
        declare_option("SECONDS", "Classify, regress or rank: the maximum training time."),
    ] = None,
    assignments: Annotated[
        list[str] | None,
        declare_option("NAME=VALUE", "Any parameter of the Python class. Repeatable.", "--set"),
    ] = None,
    ray_workers: Annotated[int | None, declare_option("N", "The number of Ray workers.")] = None,
    checkpoint: Annotated[
        str | None, declare_option("DIRECTORY", "Write checkpoints here, and resume from them.")
    ] = None,
    device: options.DeviceOption = None,
    *,
    file_options: "FileOptions",
    n_jobs: options.JobsOption = None,
) -> None:
    """Train a model on a table or an event log, and save it."""
    import quickwood
    from quickwood.cli.output import validate_output_path
    from quickwood.cli.tasks import MODEL_KINDS_BY_TASK, RoleFlags, fit_task, infer_task
    from quickwood.data import ContentSelection, filter_side_columns, infer_schema, to_name_list
    from quickwood.data.io import read_batches, read_file
    from quickwood.data.io.listing import describe_source, is_stream
    from quickwood.serialization import lock_file

    start_time = perf_counter()
    validate_output_path(output, *data_paths, users, items, eval_set)
    event_weights = {
        name: options.parse_literal(text)
        for name, text in options.parse_assignments(event_weight, "--event-weight").items()
    }
    params: dict[str, Any] = options.drop_unset(
        label_delay=_parse_label_delays(label_delay, targets or []),
        negative_sampling_rate=negative_sampling_rate,
        monotonic_cst=_parse_directions(monotone),
        keep_negatives=keep_negatives,
        event_weights=event_weights or None,
        categorical_features=categorical,
        text_features=text_columns,
        embedding_features=embedding,
        eval_metric=options.unwrap_single(eval_metrics),
        time_limit=time_limit,
        ray_workers=ray_workers,
        checkpoint=checkpoint,
        device=device,
        n_jobs=n_jobs,
    )
    for name, text in options.parse_assignments(assignments, "--set").items():
        params[name] = options.parse_literal(text)
    absolute_paths = [path.absolute() for path in data_paths]
    uses_ray = params.get("ray_workers") is not None
    if uses_ray and (stream := next(filter(is_stream, data_paths), None)):
        raise InputError(
            f"--ray-workers needs files that every worker can read, got the pipe {stream}"
        )

    def read_on_workers(context: "ExecutionContext") -> "RawTable":
        table = read_file(absolute_paths, file_options, context)
        return table.drop_non_data_rows().drop(ignored_columns)

    with show_progress_bar():
        report_progress(f"reading {describe_source(data_paths)}")
        if uses_ray:
            table = next(read_batches(data_paths, file_options, keep_all_rows=False))
        else:
            table = read_file(data_paths, file_options).drop_non_data_rows()
        side_tables = options.read_side_tables(file_options, users=users, items=items)
        target = targets[0] if targets else None
        roles = RoleFlags(
            target,
            time,
            user,
            item,
            position,
            group,
            weight,
            offset,
            validation_groups,
            event_id,
            rating,
            event_type,
            event,
        )
        roles = roles.with_format_defaults(file_options.format, table)
        task, reason = (
            (task, "--task was given") if task else infer_task(table, roles, targets or [])
        )
        if targets and len(targets) > 1:
            if task not in ("click", "classify", "regress"):
                raise InputError(f"the task {task!r} takes one --target, got {len(targets)}")
            params["target"] = targets
        ignored_columns = [] if task == "click" else ignore or []
        if task == "click" and ignore:  # the model also ignores them in side tables and updates
            params["ignore"] = [*ignore, *to_name_list(params.get("ignore"))]
        table.require_columns(ignored_columns)
        table = table.drop(ignored_columns)
        if task == "recommend" and file_options.format == "movielens" and "rating" in table:
            params.setdefault("rating", rating or "rating")
        scope = "Ray" if uses_ray else f"{table.row_count:,} rows"
        print_message(f"Task: {task} ({MODEL_KINDS_BY_TASK.get(task)}) on {scope}, as {reason}")
        report_progress("training")
        read_all_rows = read_on_workers if uses_ray else None
        side_times = options.drop_unset(users_time=users_time, items_time=items_time)
        fit_arguments = side_times | options.drop_unset(
            eval_set=eval_set and read_file(eval_set, file_options).drop_non_data_rows(),
            init_model=init_model and quickwood.load(init_model),
        )
        model = fit_task(task, table, roles, side_tables, params, read_all_rows, fit_arguments)
        with lock_file(output):  # otherwise a concurrent update would restore the old model
            model.save(output)
    _print_column_types("Columns", model.input_schema)
    for name, side_table in side_tables.items():
        id_column = roles.user if name == "users" else roles.item
        attributes = side_table.drop(filter(None, (id_column, side_times.get(f"{name}_time"))))
        attributes = attributes.drop(to_name_list(params.get("ignore")))
        if attributes.names:
            categorical_names, *content_names = (
                filter_side_columns(to_name_list(params.get(f"{role}_features")), attributes)
                for role in ("categorical", "text", "embedding")
            )
            content = ContentSelection(*content_names)
            schema, _ = infer_schema(attributes, categorical_names, content=content)
            _print_column_types(f"Columns of {name}", schema)
    if eval_metrics:
        _print_history(model)
    megabytes, seconds = output.stat().st_size / 1e6, perf_counter() - start_time
    print_message(f"Saved {output} ({megabytes:.2f} MB) in {seconds:.1f} s")


def _parse_label_delays(entries: list[str] | None, targets: list[str]) -> object:
    """Return `label_delay`. An entry without a target applies to those that no entry names."""
    named_entries = [entry for entry in entries or () if "=" in entry]
    default = next((entry for entry in reversed(entries or ()) if "=" not in entry), None)
    if not named_entries:
        return default
    named_delays = options.parse_assignments(named_entries, "--label-delay")
    return dict.fromkeys(targets, default) | named_delays


def _parse_directions(entries: list[str] | None) -> dict[str, object] | None:
    directions = options.parse_assignments(entries, "--monotone")
    return {name: options.parse_literal(text) for name, text in directions.items()} or None


def _print_history(model: "FittedModel") -> None:
    """Print the recorded metrics at evenly spaced rounds, as `quickwood inspect` lists them."""
    from quickwood.report.description import describe_model

    for scores in describe_model(model)["history"]:
        print_message(", ".join(f"{name} {value:.6g}" for name, value in scores.items()))


def _print_column_types(title: str, schema: "Schema") -> None:
    """Print each column's inferred type. The numeric columns share one line."""
    print_message(f"{title}:")
    numeric_names = []
    for name, column_type in schema.describe().items():
        if column_type == "number":
            numeric_names.append(str(name))
        else:
            print_message(f"  {name}: {column_type}")
    if numeric_names:
        omitted_count = len(numeric_names) - _MAX_PRINTED_NUMERIC_COLUMNS
        suffix = f" and {omitted_count:,} more" if omitted_count > 0 else ""
        names = ", ".join(numeric_names[:_MAX_PRINTED_NUMERIC_COLUMNS])
        print_message(f"  {names}{suffix}: number")
