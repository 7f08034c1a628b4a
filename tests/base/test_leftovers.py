"""What a killed writer leaves is cleared. A live writer's files and the user's are not."""

import os
import subprocess
import sys
import time
from pathlib import Path

import pytest

from hydra_jax.base import atomic, cache
from hydra_jax.base.paths import PlainFolder, plain_path
from hydra_jax.runtime import cache_transfer
from hydra_jax.storage import export_folder

HEX = "0123456789abcdef" * 2


def names(folder):
    return {path.name for path in folder.iterdir()}


def test_a_killed_writers_file_is_cleared_and_a_live_ones_is_not(tmp_path):
    program = """
import runpy, sys
with runpy.run_path(sys.argv[1])["replacing"](sys.argv[2]) as file:
    file.write(b"part"), file.flush(), print(flush=True), input()
"""
    own = {f".other.{HEX}", ".file.swp", f"file.{HEX}"}
    for name in own:
        (tmp_path / name).write_text("mine")
    command = [sys.executable, "-c", program, atomic.__file__, tmp_path / "file"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as writer:
        writer.stdout.readline()
        (partial,) = names(tmp_path) - own
        with atomic.replacing(tmp_path / "file"):
            assert partial in names(tmp_path)
        writer.kill()
    with atomic.replacing(tmp_path / "file"):
        pass
    assert names(tmp_path) == {"file", *own}


def test_the_cache_clears_every_entrys_leftovers_but_one_that_may_be_about_to_be_locked(tmp_path):
    (tmp_path / "entry").write_text("cached")
    (tmp_path / f".written.{HEX}").write_text("part")
    for name, age in (("new", 0), ("old", 600)):
        (tmp_path / f".{name}.{HEX}").touch()
        os.utime(tmp_path / f".{name}.{HEX}", (time.time() - age,) * 2)
    assert cache.load_or_build("entry", tmp_path / "entry", Path.read_text, pytest.fail) == "cached"
    assert names(tmp_path) == {"entry", f".new.{HEX}"}


def test_an_export_clears_killed_ones_and_the_replaced_one_only_once_it_is_whole(tmp_path):
    killed, own = ".out[1].partial-1798355222000000000", ".out[1].partial-notes"
    for name in (killed, f"{killed}.old", own):
        (tmp_path / name).mkdir()
        (tmp_path / name / "file").write_text("x")
    with export_folder.writing(tmp_path / "out[1]", False) as live:
        (live / "file").write_text("x")
        with pytest.raises(ZeroDivisionError), export_folder.writing(tmp_path / "out[1]", False):
            raise ZeroDivisionError
        assert names(tmp_path) == {live.name, f"{killed}.old", own}
    assert names(tmp_path) == {"out[1]", own}


def test_transfers_clear_partial_files_that_are_older_than_any_transfer(tmp_path):
    local, shared = tmp_path / "local", tmp_path / "shared/v1/tokenizers"
    for folder in (local, shared):
        folder.mkdir(parents=True)
        for name, age in ((f".{HEX}", 7200), (f".{HEX[::-1]}", 600), (".mine", 7200)):
            (folder / name).write_text("x")
            os.utime(folder / name, (time.time() - age,) * 2)
    (local / "ab.json").write_text("x")
    remote = cache_transfer.Folder(str(tmp_path / "shared"))
    cache_transfer.pull(remote, {"tokenizers": str(local)})
    cache_transfer.push(remote, {"tokenizers/ab.json": str(local / "ab.json")}, [])
    assert names(local) == names(shared) == {"ab.json", f".{HEX[::-1]}", ".mine"}


def test_every_host_and_start_saves_through_one_link_which_a_reader_leaves_alone(tmp_path):
    (folder := tmp_path / "lr[1e-3]").mkdir()
    (folder / "file").touch()
    killed, later = (PlainFolder(folder, is_shared=True) for _ in range(2))
    assert (link := killed.path()) == later.path() != folder
    with plain_path(folder / "file") as read:
        assert read.samefile(link / "file")
    assert (read.exists(), names(link)) == (False, {"file"})
    later.close()
    assert (link.parent.exists(), names(folder)) == (False, {"file"})
