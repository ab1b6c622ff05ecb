"""The manual names what the code has. `.ci/docs` checks its links."""

import re
from pathlib import Path

import typer

import quickwood as qw
from quickwood.cli import app

PAGES = {
    path.name: path.read_text("utf-8") for path in (Path(__file__).parents[1] / "docs").glob("*.md")
}
MANUAL_TEXT = "\n".join(text for name, text in PAGES.items() if name != "benchmarks.md")


def test_api_reference_lists_every_public_name():
    assert set(re.findall(r"^   (\w+)$", PAGES["api.md"], re.MULTILINE)) == set(qw.__all__)


def test_documented_python_names_exist():
    assert set(re.findall(r"(?<![\w.])qw\.(\w+)", MANUAL_TEXT)) <= set(qw.__all__)


def test_documented_commands_and_options_are_those_of_the_command_line():
    commands = typer.main.get_command(app).commands
    options = {
        option
        for command in commands.values()
        for parameter in command.params
        for option in (*parameter.opts, *parameter.secondary_opts)
        if option.startswith("--")
    }
    documented_commands = re.findall(r"(?:^|`)quickwood ([a-z][a-z-]+)", MANUAL_TEXT, re.MULTILINE)
    assert set(documented_commands) <= set(commands)
    for name in commands:
        assert re.search(rf"^## .*`{name}\b", PAGES["command-line.md"], re.MULTILINE), name
    text = re.sub(r"(python|pip) [^`\n]*", "", MANUAL_TEXT)  # other programs' options
    assert set(re.findall(r"(?<=[ `])--[a-z][a-z-]*", text)) - {"--help", "--version"} == options
