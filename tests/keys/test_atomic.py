"""What a killed process leaves beside its output."""

import os
import subprocess
import sys

import pytest

from partseal.keys.atomic import atomic_write
from tests.support.authority import make_home

PRELUDE = """
import os
from pathlib import Path
from partseal.keys.atomic import atomic_write
from partseal.keys.keyfiles import new_folder, write_file

def die(*_):
    os.killpg(0, 9)
"""
HALF_WRITTEN = "with atomic_write(Path('out'), 0o600) as file: file.write(b'secret'); file.flush(); die()"
CASES = {
    "while writing": HALF_WRITTEN,
    "without nameless files": f"vars(os).pop('O_TMPFILE', None)\n{HALF_WRITTEN}",
    "about to replace a file": "os.replace = die; write_file(Path('out'), b'secret', private=True)",
    "while filling a new folder": "with new_folder(Path('home')) as new: write_file(new / 'key', b'secret'); die()",
}


def left_by(script, folder):
    (folder / "out").write_bytes(b"old")
    # The output ends only when every process that has it has ended, so this waits for the clean-up too.
    command = [sys.executable, "-c", PRELUDE + script]
    assert subprocess.run(command, cwd=folder, capture_output=True, start_new_session=True).returncode == -9
    assert (folder / "out").read_bytes() == b"old"
    return os.listdir(folder)


@pytest.mark.parametrize("case", CASES)
def test_a_killed_process_group_leaves_only_what_was_there(tmp_path, case):
    assert left_by(CASES[case], tmp_path) == ["out"]


def test_a_killed_backup_leaves_no_copy_of_a_log_and_no_unfinished_file(tmp_path):
    home = make_home(tmp_path)
    script = """
import tarfile
from partseal.keys.authority.backup import AuthorityAdmin, back_up
tarfile.TarFile.add = lambda self, path, name: name.endswith('.db') and die()
back_up(AuthorityAdmin(Path('home')), Path('backup'))
"""
    assert sorted(left_by(script, tmp_path)) == ["home", "out", "source.yaml"]
    assert list(home.rglob("audit.db")) == [home / "authority" / "audit.db"]


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux has nameless files")
def test_an_unfinished_file_has_no_name_that_a_power_cut_could_leave(tmp_path):
    with atomic_write(tmp_path / "out", 0o600) as file:
        file.write(b"secret")
        assert os.listdir(tmp_path) == []
    assert (tmp_path / "out").read_bytes() == b"secret"


@pytest.mark.parametrize("nameless", [True, False])
def test_a_file_is_replaced_whole_and_privately_or_not_at_all(tmp_path, monkeypatch, nameless):
    if not nameless:
        monkeypatch.delattr(os, "O_TMPFILE", raising=False)
    out = tmp_path / "out"
    out.write_bytes(b"old")
    with pytest.raises(ZeroDivisionError), atomic_write(out, 0o600) as file:
        file.write(bytes(1 // 0))
    assert (os.listdir(tmp_path), out.read_bytes()) == (["out"], b"old")
    with atomic_write(out, 0o600) as file:
        file.write(b"new")
    assert (os.listdir(tmp_path), out.read_bytes(), out.stat().st_mode & 0o777) == (["out"], b"new", 0o600)
