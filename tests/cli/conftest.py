import csv
import io
from types import SimpleNamespace

import pytest

from quickwood.cli import main


@pytest.fixture
def run_cli(capsys):
    """Return a function that runs the command in this process, and checks its exit status."""

    def run_command(*parts, status=0):
        """Strings in `parts` are split at spaces; paths are passed as one argument each."""
        arguments = []
        for part in parts:
            arguments += part.split() if isinstance(part, str) else [str(part)]
        with pytest.raises(SystemExit) as exit_info:
            main(arguments)
        out, err = capsys.readouterr()
        assert exit_info.value.code == status, err
        return SimpleNamespace(out=out, err=err, rows=list(csv.DictReader(io.StringIO(out))))

    return run_command
