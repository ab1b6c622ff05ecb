import pytest


@pytest.fixture
def write_file(tmp_path):
    def write_file(content, name="rows.csv", encoding="utf-8"):
        path = tmp_path / name
        path.write_bytes(content.encode(encoding))
        return path

    return write_file


@pytest.fixture
def write_column(write_file):
    def write_column(cells):
        """Write a semicolon-delimited file with `cells` in column x and a constant column k."""
        return write_file("x;k\n" + "".join(f"{cell};k\n" for cell in cells))

    return write_column
