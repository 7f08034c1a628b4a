"""Users' names and text stay text in a terminal, and a message stays short."""

import io
import json
import logging
import os
import random
import subprocess
import sys

import pytest

from hydra_jax import HydraError
from hydra_jax.base.console import printable
from hydra_jax.cli import main
from hydra_jax.cli.printing import print_fields
from hydra_jax.data import DataError
from hydra_jax.reporting.display import Display

NAME, SHOWN = os.fsdecode(b"caf\xe9\x1b[2J"), r"caf\xe9\x1b[2J"


def test_only_what_a_terminal_would_obey_is_escaped():
    assert (
        printable("\0\a\r\x7f\x9b\u202e\u2066\ud800\udc10\udcff") == r"\x00\x07\r\x7f\x9b\u202e\u2066\ud800\udc10\xff"
    )
    text = "naïve\t記憶\nשם\u200f 👩\u200d💻 \\x1b [bold]"
    assert printable(text) == text


def test_a_message_of_any_length_keeps_its_cause_and_its_fix():
    rng = random.Random(0)
    for alphabet in ("ab", "ab \n", "\x1b\udce9 "):
        message = str(DataError(f"x.jsonl has no text in {''.join(rng.choices(alphabet, k=460_000))}. Name a column."))
        assert len(message) <= 2000
        assert message.startswith("x.jsonl has no text in ")
        assert message.endswith(". Name a column.")
        assert message == printable(message) == str(HydraError(message))
    assert " is damaged: " in str(HydraError(f"{'a' * 9999} is damaged: {'b' * 9999}"))


def test_notes_and_fields_are_escaped_and_json_is_exact(capsys):
    Display().note(NAME)
    print_fields({"files": [NAME], "left_out": {NAME: NAME}})
    printed = capsys.readouterr()
    assert printed.err == SHOWN + "\n"
    assert printed.out.split() == ["files:", SHOWN, "left_out:", f"{SHOWN}:", SHOWN]
    print_fields({"files": [NAME]}, as_json=True)
    assert json.loads(capsys.readouterr().out) == {"files": [NAME]}


def test_a_warning_is_escaped_for_any_handler(caplog):
    logging.getLogger("hydra_jax.data.batches").warning("100%% of %s", NAME)
    assert caplog.messages == [f"100% of {SHOWN}"]


def test_a_warning_is_shown_once_in_a_program_that_has_no_handler():
    program = f"import hydra_jax, logging; logging.getLogger('hydra_jax.data').warning('%s', {NAME!a})"
    assert subprocess.run([sys.executable, "-c", program], capture_output=True, text=True).stderr == SHOWN + "\n"


@pytest.mark.parametrize("arguments", [["--dtype", NAME], [f"--{NAME}"], ["--steps", "1", NAME, *["more"] * 2000]])
def test_a_complaint_about_flags_is_escaped_and_short(capsys, arguments):
    with pytest.raises(SystemExit, match="2"):
        main(arguments)
    printed = capsys.readouterr()
    assert printed.out == ""
    assert "--help" in printed.err
    assert printed.err == printable(printed.err)
    assert len(printed.err) <= 2000


def test_inspect_data_shows_any_name_in_any_terminal(tmp_path, monkeypatch):
    (tmp_path / f"{NAME}記.txt").write_text("Some text.")
    monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(written := io.BytesIO(), "ascii"))
    assert main(["inspect-data", "--data", str(tmp_path)]) == 0
    assert rf"{SHOWN}\u8a18.txt".encode() in written.getvalue()
