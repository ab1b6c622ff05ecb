"""Durability and error messages of atomic writes."""

import errno
import os
import stat
import sys

import pytest

from quickwood.serialization import write_atomically


@pytest.mark.skipif(sys.platform == "win32", reason="Windows cannot sync a directory")
def test_directory_is_synced_after_the_rename(tmp_path, monkeypatch):
    path = tmp_path / "model.qw"
    calls = []

    def record_sync(descriptor):
        calls.append((stat.S_ISDIR(os.fstat(descriptor).st_mode), path.exists()))

    monkeypatch.setattr(os, "fsync", record_sync)
    with write_atomically(path) as stream:
        stream.write(b"content")
    assert calls == [(False, False), (True, True)]


def test_failed_write_names_the_path_and_keeps_the_previous_file(tmp_path):
    path = tmp_path / "model.qw"
    path.write_text("previous")
    with pytest.raises(OSError, match="No space") as error_info, write_atomically(path):
        raise OSError(errno.ENOSPC, "No space left on device")
    assert error_info.value.filename == str(path)
    assert [file.read_text() for file in tmp_path.iterdir()] == ["previous"]


def test_missing_directory_error_names_the_path(tmp_path):
    path = tmp_path / "absent" / "model.qw"
    with pytest.raises(FileNotFoundError) as error_info, write_atomically(path):
        pass
    assert error_info.value.filename == str(path)
