"""The command that runs every benchmark."""

import sys

import pytest

from benchmarks import run_all

SCRIPT = """
import json, sys
print("| a |\\n|---|\\n| 1 |")
for size in (1, 2):
    print(json.dumps({"size": size, "given": " ".join(sys.argv[1:])}))
sys.exit("--fail" in sys.argv)
"""
WAITS_TO_BE_SEEN = """
import pathlib, sys, time
print("first figure")
for _ in range(2000):
    if pathlib.Path(sys.argv[1], "seen").exists():
        sys.exit(print("second figure"))
    time.sleep(0.01)
"""


def test_every_benchmark_is_listed():
    scripts = {path.name for path in run_all.FOLDER.glob("*.py") if "__main__" in path.read_text()}
    listed = {command.split()[0] for command in run_all.BENCHMARKS.values()}
    assert scripts - {"run_all.py", "official_step.py", "hub_stand_in.py"} == listed


def test_tables_are_written_past_a_failure_and_what_lacks_its_input_is_skipped(tmp_path, monkeypatch):
    (tmp_path / "x.py").write_text(SCRIPT)
    monkeypatch.setattr(run_all, "FOLDER", tmp_path)
    commands = {"bad": "x.py --fail", "taught": "x.py RUN", "good": "x.py --official DIR --data CORPUS"}
    monkeypatch.setattr(run_all, "BENCHMARKS", commands)
    with pytest.raises(SystemExit, match=r"failed, with the errors above: bad\."):
        run_all.main(["--data", "my texts", "--out", str(tmp_path / "out")])
    _, bad, taught, good = (tmp_path / "out" / "tables.md").read_text().split("## ")
    assert "It failed with status 1." in bad
    assert "Skipped: it needs --run." in taught
    assert "x.py --data 'my texts'" in good
    assert "| 1 |\n\n| size | given |\n| --- | --- |\n| 1 | --data my texts |\n| 2 | --data my texts |" in good


def test_a_table_stays_whole_when_a_log_interrupts_it():
    printed = "| a |\n|--:|\ncompiling\n| 1 |\ncompiled\n| 2 |\n\n| b |\n| --- |\n| 3 |\n"
    assert (
        run_all.tables(printed)
        == "| a |\n|--:|\n| 1 |\n| 2 |\n\n    compiling\n\n    compiled\n\n| b |\n| --- |\n| 3 |"
    )


def test_a_line_is_shown_while_its_benchmark_still_runs(tmp_path, monkeypatch):
    class Screen:
        def write(self, text):
            if "first figure" in text:
                (tmp_path / "seen").touch()

        def flush(self):
            pass

    (tmp_path / "x.py").write_text(WAITS_TO_BE_SEEN)
    monkeypatch.setattr(run_all, "FOLDER", tmp_path)
    monkeypatch.setattr(run_all, "BENCHMARKS", {"slow": "x.py OUT"})
    monkeypatch.setattr(sys, "stdout", Screen())
    run_all.main(["--out", str(tmp_path)])
    assert "second figure" in (tmp_path / "tables.md").read_text()
