"""docs/recommender.md agrees with the code."""

import re
from pathlib import Path

import pytest

import quickwood as qw
from quickwood.core.parameters import format_parameter_row, get_parameter_specs

DOCUMENTATION = (Path(__file__).parents[2] / "docs" / "recommender.md").read_text("utf-8")


@pytest.mark.filterwarnings("ignore:The ranker scored below")
def test_tutorial_code_runs_and_outperforms_popularity(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    namespace = {}
    exec("".join(re.findall(r"```python\n(.*?)```", DOCUMENTATION, re.DOTALL)), namespace)
    assert namespace["top_items"].num_rows == 10
    assert namespace["metrics"]["ndcg"] > namespace["metrics"]["retrievers"]["popular"]["ndcg"]


def test_parameter_table_matches_declarations():
    for spec in get_parameter_specs(qw.Recommender).values():
        assert format_parameter_row(spec) in DOCUMENTATION
