from functools import cache

import pytest

import quickwood
from quickwood.server.limits import MAX_BODY_BYTES, MAX_K, MAX_ROWS

ROW = {"shop": 7, "size": 1.5}


@pytest.fixture(scope="module")
def server(start_server, model_directory):
    return start_server(model_directory / "values", "--allow-host", "API.example.com:8443").client


@pytest.fixture(scope="module")
def serve_model(start_server, model_directory):
    """Return a function from a model's name to a client of its server, and the model itself."""
    return cache(
        lambda name: (
            start_server(model_directory / name).client,
            quickwood.load(model_directory / name),
        )
    )


def test_classifier_predictions_match_python_api(serve_model):
    server, model = serve_model("classes")
    for rows in ([ROW], [[7, 1.5]], [ROW] * 1000):
        actual = server.post("/predict", json={"rows": rows}).json()["predictions"]
        no, yes = model.predict_proba([ROW])[0]
        expected = {"prediction": "yes", "probability_no": no, "probability_yes": yes}
        assert actual == [pytest.approx(expected)] * len(rows)
    assert server.post("/predict", json={"rows": []}).json()["predictions"] == []
    health = server.get("/health").json()
    assert (health["kind"], health["columns"]["size"]) == ("QuickwoodClassifier", "number")


def test_prediction_intervals_match_python_api(serve_model, server):
    client, model = serve_model("intervals")
    request = {"rows": [ROW], "interval": 0.8}
    lower, upper = model.predict_interval([ROW], 0.8)[0]
    expected = {"prediction": model.predict([ROW])[0], "lower": lower, "upper": upper}
    assert client.post("/predict", json=request).json()["predictions"] == [expected]
    assert "interval" in client.post("/predict", json=request | {"interval": 80}).json()["detail"]
    for other_client, message in (
        (server, "calibration"),
        (serve_model("classes")[0], "regressor"),
    ):
        response = other_client.post("/predict", json=request)
        assert response.is_client_error and message in response.json()["detail"]


def test_click_model_routes_match_python_api(serve_model):
    server, model = serve_model("clicks")
    row = {"user_id": "u1", "item_id": "i2", "device": "ios", "position": 1}
    row["timestamp"] = "2026-02-03T10:00:00Z"
    actual = server.post("/predict", json={"rows": [row]}).json()
    assert actual["predictions"] == [{"probability": model.predict([row])[0]}]
    request = {
        "user": "u1",
        "items": ["i1", "i2", "new"],
        "context": {"device": "ios", "timestamp": row["timestamp"]},
        "k": 2,
    }
    assert server.post("/rank", json=request).json()["items"] == model.rank(**request).to_pylist()
    ranked_items = server.post("/recommend", json={"users": ["u1", 5], "k": 3}).json()["items"]
    assert ranked_items[:3] == model.rank("u1", context={"timestamp": "now"}, k=3).to_pylist()
    assert len(ranked_items) == 6
    assert len(server.post("/rank", json={"user": None, "k": 3}).json()["items"]) == 3
    for users in (["", 3], [10**30]):
        ranked_items = server.post("/recommend", json={"users": users}).json()["items"]
        assert len(ranked_items) == 10 * len(users)


def test_recommender_serves_known_and_anonymous_users(serve_model):
    server, model = serve_model("lists")
    request = {"users": ["u1", "nobody"], "k": 3, "deny": ["i1"]}
    actual = server.post("/recommend", json=request).json()["items"]
    assert actual == model.recommend(**request).to_pylist()
    actual = server.post("/recommend", json={"recent": ["i3"]}).json()["items"]
    assert actual == model.recommend_after(["i3"]).to_pylist()
    assert "use recommend" in server.post("/predict", json={"rows": [ROW]}).text


def test_invalid_request_error_names_field(server):
    for path, body, message in [
        ("/predict", {}, "rows: Field required"),
        ("/predict", {"rows": [ROW, 3]}, "rows.1"),
        ("/predict", {"rows": [{"shop": 7}]}, "no column 'size'"),
        ("/predict", {"rows": [ROW | {"size": "big"}]}, "column 'size': 'big' (row 1)"),
        ("/predict", {"rows": [ROW | {"shop": {"a": 1}}]}, "column 'shop'"),
        ("/predict", {"rows": [[1]]}, "expecting 2"),
        ("/predict", {"rows": [{}] * (MAX_ROWS + 1)}, "rows: List should have at most"),
        ("/predict", {"rows": [ROW], "row": 1}, "row: Extra inputs"),
        ("/rank", {"user": 1, "k": MAX_K + 1}, "k: Input should be less than"),
        ("/rank", {"user": [1]}, "user: an id must be"),
        ("/rank", {"user": 1}, "cannot rank"),
        ("/recommend", {}, "either users or recent"),
        ("/recommend", {"users": [1] * 101, "k": 1000}, "users times k"),
    ]:
        response = server.post(path, json=body)
        assert response.status_code == 422
        assert message in response.json()["detail"]


@pytest.mark.parametrize("body", [b"{", b"\xff", b"[" * 100_000, b'{"rows": [], "\\ud800": NaN}'])
def test_malformed_json_is_refused(server, body):
    headers = {"content-type": "application/json"}
    assert server.post("/predict", content=body, headers=headers).status_code in (400, 422)


def test_oversized_body_is_refused_with_or_without_content_length(server):
    body = b" " * (MAX_BODY_BYTES + 1)
    for content in (body, iter([body])):
        assert server.post("/predict", content=content).status_code == 413


def test_openapi_is_served_and_unknown_host_is_refused(server):
    assert {"/predict", "/rank", "/recommend"} < set(server.get("/openapi.json").json()["paths"])
    assert server.get("/docs").status_code == 200
    assert server.get("/health", headers={"host": "other.invalid"}).status_code == 400


def test_allowed_host_with_port_is_accepted(server):
    for host in ("api.example.com:8443", "api.example.com"):
        assert server.get("/health", headers={"host": host}).status_code == 200


def test_openapi_error_schema_matches_error_body(server):
    openapi = server.get("/openapi.json").json()
    for path in ("/predict", "/rank", "/recommend"):
        content = openapi["paths"][path]["post"]["responses"]["422"]["content"]
        schema_name = content["application/json"]["schema"]["$ref"].rpartition("/")[2]
        properties = openapi["components"]["schemas"][schema_name]["properties"]
        assert {name: spec["type"] for name, spec in properties.items()} == {"detail": "string"}
        assert isinstance(server.post(path, json={}).json()["detail"], str)


def test_extreme_timestamps_cause_no_server_error(serve_model):
    server, _ = serve_model("clicks")
    row = {"user_id": "u1", "item_id": "i2", "device": "ios", "position": 1}
    for timestamp in ("0001-01-01T00:00:00", "9999-12-31T23:59:59", -(2**63), 10**30, 1e308):
        time_column = {"timestamp": timestamp}
        for path, body in (
            ("/predict", {"rows": [row | time_column]}),
            ("/rank", {"user": "u1", "context": time_column}),
        ):
            assert server.post(path, json=body).status_code in (200, 422), (path, timestamp)


def test_auction_with_reasons_matches_python_api(serve_model):
    server, model = serve_model("clicks")
    request = {
        "user": "u1",
        "items": [{"item_id": f"i{index}", "bid": index, "position": 2} for index in range(1, 9)],
        "context": {"timestamp": "2026-02-03T10:00:00Z"},
        "k": 3,
        "bid": "bid",
        "score_weights": {"click": 2},
        "deny": ["i8"],
        "where": {"bid": {"min": 2}},
        "exploration": 0.5,
        "random_state": 2,
    }
    assert server.post("/rank", json=request).json()["items"] == model.rank(**request).to_pylist()
    actual = server.post("/rank", json=request | {"reasons": 2}).json()["items"]
    assert actual == model.reasons(**request, top=2).to_pylist()
