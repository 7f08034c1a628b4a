"""`compare`, on runs whose metrics are made up, and on one that has trained."""

import json
import math
from pathlib import Path

import pytest
from micro_run import read_metrics

import hydra_jax
from hydra_jax import HydraError, preset
from hydra_jax.cli import main
from hydra_jax.storage import run_folder

PER_STEP = 2048
LINES = [
    {"step": 1, "loss": 7.0, "tokens_per_s": PER_STEP / 3},
    {"step": 10, "loss": 5.0, "tokens_per_s": PER_STEP},
    {"step": 15, "val_bpb": 1.5},
    {"step": 20, "loss": 4.0, "tokens_per_s": PER_STEP / 2},
    {"step": 20, "val_bpb": 1.75},
]


@pytest.fixture
def write_run(tmp_path, monkeypatch):
    def write_run(name, lines=LINES, validation="a digest", recorded=None, **changes):
        config = preset("tiny", out=name, **changes)
        record = run_folder.Record(config, 20, {"validation": validation}, None, **recorded or {})
        run_folder.write_json(Path(name, run_folder.RECORD), record.to_json())
        if lines:
            Path(name, run_folder.METRICS).write_text("".join(json.dumps(line) + "\n" for line in lines))
        return name

    monkeypatch.chdir(tmp_path)
    return write_run


def rows(comparison):
    return [" ".join(line.split()) for line in str(comparison).splitlines()]


def test_only_the_settings_that_differ_stand_beside_the_results(write_run):
    scores = [*LINES[:-1], {"step": 20, "val_bpb": 1.25, "val_bpb/code": 1.0, "tasks/piqa/acc": 0.5}]
    other = write_run("runs/b", scores, optimizer={"learning_rate": 0.01}, no_htm=True, mirror="s3://bucket/b")
    comparison = hydra_jax.compare(write_run("runs/a"), other)
    assert rows(comparison)[:6] == [
        "a b",
        "no_htm false true",
        "optimizer.learning_rate 0.006 0.01",
        "",
        "bits per byte 1.7500 1.2500",
        "best bits per byte 1.5000 1.2500",
    ]
    wanted = {"bits per byte of code - 1.0000", "tasks/piqa/acc - 0.5000", "seconds training 32.0 32.0"}
    assert wanted <= set(rows(comparison))
    assert not comparison.notes


def test_a_notebook_shows_the_table_and_the_plot(write_run, monkeypatch):
    shown = []
    monkeypatch.setattr(pytest.importorskip("IPython.display"), "display", lambda item, **_: shown.append(item))
    comparison = hydra_jax.compare(write_run("a"), write_run("b"))
    comparison._ipython_display_()
    assert shown[0] == {"text/plain": str(comparison)} and shown[1].data.startswith(b"\x89PNG")


def test_seconds_add_up_each_lines_steps_at_their_own_speed(write_run):
    first = hydra_jax.compare(write_run("a"), write_run("b")).runs[0]
    assert first.curve == {
        "step": [15, 20],
        "tokens": [15 * PER_STEP, 20 * PER_STEP],
        "seconds": [3 + 9 + 5 * 2, 3 + 9 + 10 * 2],
        "val_bpb": [1.5, 1.75],
    }
    assert first.results["tokens_per_s"] == 20 * PER_STEP / 32


def test_runs_that_are_unfinished_garbled_diverged_or_scored_on_other_text_say_so(write_run):
    with Path(write_run("going", LINES[:3]), run_folder.METRICS).open("ab") as file:
        file.write(b'\0\xff\n[1]\n{"step": "x"}\n{"loss": 1}\n{"step": 20, "val_b')
    diverged = write_run("diverged", [*LINES[:-1], {"step": 20, "val_bpb": None}], "another digest")
    comparison = hydra_jax.compare(["going", write_run("new", []), diverged])
    assert comparison.notes[:2] == [
        "going is at step 15 of 20. Its score is from step 15.",
        "new is at step 0 of 20. It has no score yet.",
    ]
    assert "validation texts differ" in comparison.notes[2]
    assert comparison.runs[0].curve["seconds"] == [18]
    assert math.isnan(comparison.runs[2].results["val_bpb"])
    assert "bits per byte 1.5000 - nan" in rows(comparison)


def test_what_was_scored_counts_and_not_the_files_that_held_it(write_run):
    first = write_run("a", recorded={"scored": "x"})
    assert not hydra_jax.compare(first, write_run("b", validation="other files", recorded={"scored": "x"})).notes
    assert "texts differ" in hydra_jax.compare(first, write_run("c", recorded={"scored": "y"})).notes[0]
    assert not hydra_jax.compare(first, write_run("earlier")).notes


def test_own_parts_of_one_name_are_told_apart(write_run):
    def run_with(name, optimizer):
        parts = {"optimizer": optimizer, "mixer": "same"}
        own = {part: {"arrays": "", "program": program, "setting": name} for part, program in parts.items()}
        return write_run(name, recorded={"own": own}, model={"pattern": "X", "mixer": "Mine"})

    names = run_with("a", "slow"), run_with("b", "fast"), run_with("c", "slow")
    run_folder.write_json(Path("a", run_folder.SUMMARY), {"parameters": 1234})
    a, b, c = hydra_jax.compare(names).runs
    assert list(a.settings) == ["optimizer fingerprint"]
    assert a.settings == c.settings != b.settings
    assert (a.results["parameters"], b.results["parameters"]) == (1234, None)


def test_a_sweep_gets_a_row_for_each_run_and_names_stay_text(write_run):
    names = ["x/run", "y/run", "_hidden", "$\\bad$", "\x1b[2J\nred"]
    comparison = hydra_jax.compare(write_run(name, seed=seed) for seed, name in enumerate(names))
    assert [row.partition(" 1.75")[0] for row in rows(comparison)[1:]] == [
        *(f"{name} {seed}" for seed, name in enumerate(names[:4])),
        "\\x1b[2J red 4",
    ]
    drawn = comparison.plot("svg").decode()
    assert all(f"<!-- {text} -->" in drawn for text in [*names[:4], "training tokens", "seconds of training steps"])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["a"], "two or more runs"),
        (["a", "./a/"], "two or more runs"),
        (["a", "gone"], "There is no run in gone"),
        (["a", "hf://me/mirror"], "takes no URL"),
        (["a", "s3:/bucket/run"], "takes no URL"),
        (["a", str(Path(__file__).parents[1] / "fixtures/transformers_format_1")], "is an export or an import"),
        (["a", "b", "--plot", "plot.txt"], "End its name in .png"),
    ],
)
def test_a_mistake_gets_one_message_and_writes_nothing(write_run, capsys, arguments, message):
    write_run("a"), write_run("b")
    assert main(["compare", *arguments]) == 1
    assert message in capsys.readouterr().err
    assert sorted(map(str, Path().iterdir())) == ["a", "b"]
    with pytest.raises(HydraError, match="not a int"):
        hydra_jax.compare("a", 3)


def test_the_command_compares_a_real_run_with_one_of_an_earlier_release(finished_run, tmp_path, monkeypatch, capsys):
    config, summary = finished_run
    earlier = Path(__file__).parents[1] / "fixtures" / "run_format_2" / "run"
    monkeypatch.chdir(tmp_path)
    assert main(["compare", config.out, str(earlier), "--json"]) == 0
    now, then = json.loads(capsys.readouterr().out)["runs"]
    assert run_folder.read_record(Path(config.out)).scored and not run_folder.read_record(earlier).scored
    assert (now["finished"], then["finished"]) == (True, True)
    assert now["settings"]["memory.tables"] and not then["settings"]["memory.tables"]
    assert all(now["results"][key] == getattr(summary, key) for key in ("val_bpb", "loss", "tokens", "parameters"))
    assert now["curve"]["step"] == [line["step"] for line in read_metrics(config.out) if "val_bpb" in line]
    assert Path("compare.png").read_bytes().startswith(b"\x89PNG")
