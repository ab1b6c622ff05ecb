"""Input rules that must also hold after saving, in plots and over HTTP."""

import datetime as dt

import numpy as np
import polars as pl
import pytest
from matplotlib.figure import Figure

import quickwood as qw


def write_percentages(directory, percentages):
    path = directory / "rates.csv"
    rows = [f"{value}%,{index % 7},{int(value > 30)}\n" for index, value in enumerate(percentages)]
    path.write_text("rate,item,outcome\n" + "".join(rows))
    return path


@pytest.mark.parametrize("predictor", ["preset", "clicks", "server"], indirect=True)
def test_fraction_is_refused_by_a_model_trained_on_percentages(predictor, tmp_path):
    path = write_percentages(tmp_path, np.random.default_rng(0).integers(1, 60, 600))
    if predictor.name == "clicks":
        predictor.fit(path, None, item="item", trusted_features="rate")
        with pytest.raises(qw.InputError, match="ambiguous"):
            predictor.model.rank(None, context={"rate": 0.5})
    else:
        predictor.fit(path, "outcome")
    scores = predictor.predict_scores({"rate": ["0.5%", "50%"], "item": [1, 1]})
    assert scores.round().tolist() == [0, 1]
    with pytest.raises(qw.InputError, match=r"column 'rate'.* write '50%' or '0.5%'"):
        predictor.predict_scores({"rate": [0.5], "item": [1]})


def test_plots_accept_a_polars_list_of_strings():
    rng = np.random.default_rng(0)
    tags = [["a", tag] for tag in rng.choice(["b", "c"], 3000).tolist()]
    frame = pl.DataFrame({"noise": rng.normal(size=3000), "tags": tags})
    y = [float("b" in row) for row in tags]
    model = qw.QuickwoodRegressor(preset="lightgbm", n_jobs=1).fit(frame, y)
    axes = qw.plot_importance(model, frame, ax=Figure().subplots())
    labels = [label.get_text() for label in axes.get_yticklabels()]
    assert labels[np.argmax([bar.get_width() for bar in axes.patches])] == "tags"
    axes = qw.plot_partial_dependence(model, frame, "tags", ax=Figure().subplots())
    assert {"a|b", "a|c"} == {label.get_text() for label in axes.get_yticklabels()}


@pytest.mark.filterwarnings("ignore:context has no 'time'")
@pytest.mark.parametrize("predictor", ["server"], indirect=True)
def test_server_ranks_an_old_log_at_the_current_hour(predictor):
    # The log ends 12 hours from the current hour, and users click only within 6 hours of it.
    end = dt.datetime(2020, 3, 1, (dt.datetime.now(dt.UTC).hour + 12) % 24)
    hours_before_end = np.arange(4000)[::-1] / 4
    log = {
        "time": [end - dt.timedelta(hours=hours) for hours in hours_before_end],
        "user": np.arange(4000) % 5,
        "item": np.arange(4000) % 3,
        "click": np.random.default_rng(0).random(4000)
        < np.where(abs(hours_before_end % 24 - 12) < 6, 0.8, 0.05),
    }
    model = qw.ClickModel("click", time="time", user="user", item="item", n_jobs=1).fit(log)
    model.save(predictor.model_path)
    response = predictor.load_model().post_json("/rank", user=1, k=1)
    assert response["items"][0]["score"] > 0.6
    assert model.rank(1, context={"time": end}, k=1)["score"][0].as_py() < 0.2


def test_command_line_ranks_for_a_click_model_without_a_user_column(cli):
    items = np.arange(600) % 3
    clicks = np.random.default_rng(0).random(600) < np.take([0.1, 0.7, 0.3], items)
    cli.fit({"item": items}, clicks, "--item=item", n_estimators=5)
    assert cli.read_command_output("recommend", cli.model_path)["item"].to_pylist() == [1, 2, 0]
    cli.run_command("recommend", cli.model_path, "-o", cli.directory / "items.csv")
    assert (cli.directory / "items.csv").read_text().splitlines()[1].startswith(",1,1,")
