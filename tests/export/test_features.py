"""Each feature in ONNX Runtime against the pipeline's own value, bit for bit."""

import dataclasses
import typing
import uuid

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import quickwood as qw
from quickwood.data import ContentSelection, infer_schema
from quickwood.export import transforms
from quickwood.export.columns import NamedColumns
from quickwood.export.features import add_feature_pipeline
from quickwood.export.graph import COLUMN_OPSETS, GraphBuilder
from quickwood.export.outputs import add_link
from quickwood.features import (
    ArithmeticFeature,
    BinnedComponent,
    CalendarFeature,
    CategoricalComponent,
    CenteredTarget,
    ColumnValue,
    FeaturePipeline,
    FeaturePlan,
    GroupDeviation,
    RowTransform,
    TrainingFeatures,
    plan_features,
)
from quickwood.features.calendar import CALENDAR_FIELDS
from quickwood.features.content_encoding import ContentEncoder
from quickwood.features.content_projection import ContentProjection
from quickwood.features.crosses import CrossComponent
from quickwood.features.pipeline import ServingEncoder
from quickwood.features.transforms import OrdinalEncoder, TagCount
from quickwood.features.vectorizers import TermVectorizer
from quickwood.objectives import LINKS

EXAMPLE_SETTINGS = settings(max_examples=20, deadline=None, derandomize=True, database=None)
MISSING_TIMESTAMP = np.iinfo(np.int64).min


@pytest.fixture(scope="module")
def create_checker(create_client):
    """Return a factory of functions that compare the graph's features of rows with a pipeline's."""

    def create_checker(schema, pipeline):
        graph = GraphBuilder(COLUMN_OPSETS)
        columns = NamedColumns(graph, schema, "float64")
        matrix, indices = add_feature_pipeline(columns, pipeline, np.arange(len(pipeline.names)))
        graph.add_output("raw", matrix, np.float64, len(indices))
        graph.model.metadata_props.add(key="inputs", value=columns.format_metadata())
        client = create_client(graph.model)

        def check_features(rows):
            rows = pd.DataFrame(rows)
            expected = np.column_stack(pipeline.transform(schema.convert_table(rows)))
            np.testing.assert_array_equal(client.run(rows)["raw"], expected[:, indices])

        return check_features

    return create_checker


def fit_pipeline(rows, plan=None, **schema_options):
    """Return the schema and the pipeline of `plan`, or of the default plan, for a random target."""
    schema, table = infer_schema(pd.DataFrame(rows), **schema_options)
    target = CenteredTarget.from_target(np.random.default_rng(0).normal(size=table.row_count))
    return schema, TrainingFeatures(table, plan or plan_features(table, schema), target).pipeline


def create_code_pipeline(values, name="value"):
    """Return a schema and a pipeline whose one feature is the category code of `values`."""
    schema, _ = infer_schema(pd.DataFrame({name: values}), categorical_features=[name])
    codes = np.arange(schema.get_vocabulary(name).size)
    encoder = OrdinalEncoder.from_code_values(name, codes, name)
    return schema, FeaturePipeline([], [encoder], [], ())


def test_every_pipeline_class_has_a_converter():
    """A new class needs a converter. Until it has one, export refuses it by name."""
    batched_classes = {ArithmeticFeature}
    binned_type = typing.get_type_hints(BinnedComponent)["transform"]
    click_only_classes = {ContentProjection}
    for union, converter in [
        (RowTransform.__value__ | binned_type, transforms.convert_transform),
        (ServingEncoder.__value__, transforms.convert_encoder),
        (CrossComponent.__value__, transforms.convert_component),
    ]:
        missing_classes = set(typing.get_args(union)) - set(converter.registry)
        assert missing_classes <= batched_classes | click_only_classes


@pytest.mark.parametrize("link", LINKS)
def test_every_link_matches(link):
    margins = np.array([[0.25, -30.0, 2.0], [-1.0, -2.0, 0.0]])
    graph = GraphBuilder()
    predictions = add_link(graph, link, graph.add_input("raw", np.float64, 3), 3)
    graph.add_output("prediction", predictions, np.float64, 3)
    session = pytest.importorskip("onnxruntime").InferenceSession(graph.model.SerializeToString())
    np.testing.assert_allclose(session.run(None, {"raw": margins})[0], LINKS[link](margins))


def test_class_without_converter_is_refused_by_name():
    projection = ContentProjection("title", "score", None, np.zeros((1, 1), np.float32))
    with pytest.raises(qw.InputError, match=r"ContentProjection of columns \['title'\].*'matrix'"):
        transforms.convert_transform(projection, None)


@pytest.mark.parametrize("name", ["city", "city_id"])
def test_string_categories_match_with_padding_and_letter_case(create_checker, name):
    keys = ["Paris", "Zürich", "ÉVRY", "서울", "lima", "LIMA", "True", "a b", "Straße"]
    check_features = create_checker(*create_code_pipeline([*keys, None], name))
    spellings = [str, str.lower, str.upper, str.title, " {}  ".format, "{}x".format]
    check_features({name: [spell(key) for key in keys for spell in spellings]})
    for values in (["1", "0", "false", None, ""], [" "], [""], []):
        check_features({name: pd.Series(values, dtype="str")})


@pytest.mark.parametrize(
    ("values", "unseen_value"),
    [
        (pd.array([3, -7, 2**60 + 1, None], "Int64"), 2**60),
        (pd.array([0.5, 0.0, 1e300, None], "Float64"), 0.25),
        (pd.array([True, None], "boolean"), False),
    ],
)
def test_numeric_categories_match(create_checker, values, unseen_value):
    check_features = create_checker(*create_code_pipeline(values))
    check_features({"value": pd.array([*values, unseen_value], values.dtype)})


def test_uuid_categories_are_strings_in_any_letter_case(create_checker):
    ids = [uuid.UUID(int=0xABCDEF * index) for index in range(4)]
    check_features = create_checker(*create_code_pipeline(ids[:3]))
    check_features({"value": [text for id_ in ids for text in (str(id_), str(id_).upper())]})


@pytest.mark.parametrize(("origin", "dtype"), [(-(2**62), "Int64"), (2**63 + 5, "UInt64")])
def test_large_integers_keep_their_distance_from_the_origin(create_checker, origin, dtype):
    schema, pipeline = fit_pipeline({"n": pd.array([origin + i for i in range(9)], dtype)})
    assert schema["n"].origin
    values = [origin - 9, origin + 1, origin + 2**40 + 1, 7, 2**63 - 1, None]
    create_checker(schema, pipeline)({"n": pd.array(values, dtype)})


@pytest.mark.parametrize("time_zone", [None, "America/New_York", "Australia/Lord_Howe", "+05:45"])
def test_calendar_features_match(create_checker, time_zone):
    def to_rows(timestamps_us):
        times = pd.Series(np.array(timestamps_us, np.int64).view("M8[us]"))
        return {"at": times.dt.tz_localize("UTC") if time_zone else times}

    schema, _ = infer_schema(pd.DataFrame(to_rows([0, 1])))
    schema = schema.with_column_type("at", dataclasses.replace(schema["at"], time_zone=time_zone))
    features = [ColumnValue("at"), *(CalendarFeature("at", field) for field in CALENDAR_FIELDS)]
    check_features = create_checker(schema, FeaturePipeline([], features, [], ()))

    # Every half hour of these years includes their leap days and their changes of offset.
    for year in (1883, 1900, 1968, 2000, 2024, 2100, 2500, 2904):
        half_hours = (
            np.arange(str(year), str(year + 1), 30, "M8[m]").astype("M8[us]").view(np.int64)
        )
        check_features(to_rows([*half_hours, *(half_hours - 1), MISSING_TIMESTAMP]))

    @EXAMPLE_SETTINGS
    @given(st.lists(st.integers(-(6 * 10**16), 25 * 10**16), max_size=20))  # years 69 to 9892
    def check_any_time(timestamps_us):
        check_features(to_rows(timestamps_us))

    check_any_time()


def test_derived_numbers_and_crosses_match(create_checker):
    rng = np.random.default_rng(0)
    cities = ["Lima", "Oslo", "Rome", None]
    rows = {"a": rng.normal(size=500), "b": rng.normal(size=500), "city": rng.choice(cities, 500)}
    cuts = np.linspace(-2, 2, 2049)
    a, b, city = ColumnValue("a"), ColumnValue("b"), CategoricalComponent("city", 4)
    means = OrdinalEncoder.from_code_values("city", rng.normal(size=3), "mean")  # omits Rome
    plan = FeaturePlan(
        ["b"],
        [
            *(ArithmeticFeature(a, operator, b, 0.3) for operator in "+-*/"),
            GroupDeviation(a, means),
        ],
        crosses=[
            (city,),
            (BinnedComponent(a, cuts[::512]), city),
            (CategoricalComponent("city", 3), BinnedComponent(b, cuts[::64])),
            (city, *[BinnedComponent(a, cuts)] * 7),  # its keys overflow
        ],
    )
    check_features = create_checker(*fit_pipeline(rows, plan))
    check_features(rows)
    boundaries = [*cuts[::64], *np.nextafter(cuts[::64], 9), -0.0]
    numbers = st.floats() | st.sampled_from(boundaries)

    @EXAMPLE_SETTINGS
    @given(st.lists(st.tuples(numbers, numbers, st.sampled_from([*cities, "new"])), min_size=9))
    def check_any_rows(records):
        check_features(pd.DataFrame(records, columns=list(rows)))

    check_any_rows()


@pytest.mark.parametrize("tags", [[f"tag{index}" for index in range(150)], list(range(150))])
def test_tag_features_match(create_checker, tags):
    rng = np.random.default_rng(0)
    rows = {"tags": [rng.choice(tags[:129], size % 40).tolist() for size in range(400)]}
    schema, pipeline = fit_pipeline(rows)
    (encoder,) = pipeline.target_encoders
    pipeline = dataclasses.replace(
        pipeline,
        transforms=[*pipeline.transforms, TagCount("tags", 50)],
        target_encoders=[encoder, dataclasses.replace(encoder, vocabulary_size=50)],
    )
    check_features = create_checker(schema, pipeline)
    check_features({"tags": [*rows["tags"], tags, None]})

    @EXAMPLE_SETTINGS
    @given(st.lists(st.lists(st.sampled_from(tags)), max_size=5))
    def check_any_rows(lists):
        check_features({"tags": pd.Series(lists, dtype=object)})

    check_any_rows()


def test_embedding_features_match(create_checker):
    vectors = np.random.default_rng(0).normal(size=(200, 40)).astype(np.float32)
    rows = {"image": list(vectors)}
    check_features = create_checker(*fit_pipeline(rows, content=ContentSelection()))
    vectors[:3, 5] = [np.nan, np.inf, -np.inf]
    for row_count in (200, 1, 0):
        check_features({"image": pd.Series(rows["image"][:row_count], dtype=object)})


def test_text_features_match(create_checker):
    rng = np.random.default_rng(0)
    words = [
        "not",
        "Good",
        "flattering",
        "ΟΔΟΣ",
        "İ",
        "좋아요",
        "東京都庁",
        "😀",
        "\uff37ide",
        "𐐀𐐀",
        "é",
    ]
    pieces = [*words, " ", " ", "!", "-", "$", "\u0301", "\n"]
    texts = ["".join(rng.choice(pieces, 12)) for _ in range(200)]
    long_text = " ".join(f"word{index}" for index in range(4300))  # over MAX_TERMS_PER_TEXT
    schema, table = infer_schema(
        {"review": [*texts, long_text, f"! {long_text}"]}, content=ContentSelection(["review"])
    )
    vectorizer = TermVectorizer.fit(table["review"].dictionary)
    coefficients = rng.normal(size=(vectorizer.feature_count + 1, 2)).astype(np.float32)
    encoder = ContentEncoder("review", vectorizer, coefficients, 0, 0.0)
    check_features = create_checker(schema, FeaturePipeline([], [], [encoder], ("a", "b")))
    check_features({"review": [*texts, None, "unknown"]})
    check_features({"review": [f"{long_text} Good word7 word4299", f"not $ {long_text}"]})

    @EXAMPLE_SETTINGS
    @given(st.lists(st.lists(st.sampled_from(pieces) | st.text(max_size=2)).map("".join)))
    def check_any_rows(strings):
        check_features({"review": pd.Series(strings, dtype="str")})

    check_any_rows()
