"""The code blocks of the click prediction tutorial."""

import re
from pathlib import Path

TUTORIAL_PATH = Path(__file__).parents[2] / "docs" / "tutorial-clicks.md"


def test_tutorial_code_runs_and_saves_a_model(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    code_blocks = re.findall(r"```python\n(.*?)```", TUTORIAL_PATH.read_text(), re.DOTALL)
    namespace = {}
    exec("\n".join(code_blocks), namespace)
    assert namespace["top_items"]["score"][0].as_py() > namespace["probabilities"].mean()
    assert (tmp_path / "shop.qw").exists()
