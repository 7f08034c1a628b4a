"""The race's search and arithmetic, on made-up runs, and one real run of its scorer."""

import json
import math

import pytest

from experiments import race, race_arms, race_handicaps, race_report, race_runs
from experiments.race_arms import FIRST, HYDRA, MAMBA, MEDIUM, TRANSFORMER
from experiments.results import Results
from hydra_jax.model.size import parameter_count

FINAL = {MAMBA: 1.40, TRANSFORMER: 1.30, FIRST: 1.35}


@pytest.fixture
def trained(monkeypatch):
    """Every pass takes 100 s. HYDRA gains 0.1 with each doubling, and ends a pass at 1.2."""
    calls = []

    def train(self, name, learning_rate, seed, share):
        if share:
            calls.append((name, learning_rate, seed, share))
        miss = abs(math.log(learning_rate / self.arms[name].optimizer.learning_rate))
        bpb = FINAL.get(name, 1.2 - 0.1 * math.log2(share or 1) + 0.05 * (name != HYDRA))
        return {"bpb": bpb + miss, "seconds": 100 * share, "tokens": round(1000 * share)}

    monkeypatch.setattr(race_runs.Runs, "_train", train)
    return calls


def test_the_race_finds_the_seconds_to_each_rivals_loss_and_resumes(trained, micro_corpus, tmp_path, capsys):
    flags = ["--toy", "--data", str(micro_corpus), "--out", str(tmp_path)]
    race.main(flags)
    text = capsys.readouterr().out
    assert f"| {MAMBA} | 1.400 ± 0.000 | 100.0 ± 0.0 | 25.0 ± 0.0 | 4.00 ± 0.00x |" in text
    assert f"| {TRANSFORMER} | 1.300 ± 0.000 | 100.0 ± 0.0 | 50.0 ± 0.0 | 2.00 ± 0.00x |" in text
    assert f"| {FIRST} | 1.350 ± 0.000 | 100.0 ± 0.0 | 35.4 ± 0.0 | 2.83 ± 0.00x |" in text
    assert "| No pointer | 1.450 | +0.050 | +0.0% |" in text
    assert text == (tmp_path / "table.md").read_text() + "\n"
    assert "<svg" in (tmp_path / "race.svg").read_text()
    tuning = [run["arm"] for run in json.loads((tmp_path / "results.json").read_text())["runs"] if not run["seed"]]
    assert sorted(tuning) == sorted([HYDRA, MAMBA, TRANSFORMER] * 3)
    trained.clear()
    race.main(flags)
    assert not trained
    assert capsys.readouterr().out == text


def test_a_long_race_trains_only_the_first_two_rivals_and_tunes_nothing(trained, micro_corpus, tmp_path, capsys):
    race.main(["--toy", "--long", "--seeds", "1", "--no-variants", "--data", str(micro_corpus), "--out", str(tmp_path)])
    assert [(name, seed) for name, _, seed, _ in trained if name != HYDRA] == [(MAMBA, 1), (TRANSFORMER, 1)]
    assert f"| {MAMBA} | 1.400 | 100.0 | 25.0 | 4.00x |" in (text := capsys.readouterr().out)
    assert FIRST not in text


@pytest.mark.parametrize(("best", "found", "runs"), [(0, 0, 3), (-1, -1, 4), (2, 2, 5), (9, 3, 5)])
def test_tuning_goes_on_while_the_best_rate_is_at_an_end(best, found, runs):
    rates = []

    def run(rate):
        rates.append(rate)
        return {"learning_rate": rate, "bpb": abs(math.log(rate, race.RATE_STEP) - best)}

    assert race.tune(run, 1.0) == pytest.approx(race.RATE_STEP**found)
    assert len(rates) == runs


def test_seconds_lie_between_runs_and_never_beyond_them():
    runs = [{"share": 0.5, "bpb": 1.2, "seconds": 40}, {"share": 0.125, "bpb": 1.4, "seconds": 10}]
    assert [race_report.seconds_to(bpb, runs) for bpb in (1.5, 1.3, 1.1)] == [10, pytest.approx(20), None]


def test_the_handicaps_slow_mamba_down_and_speed_the_transformer_up(tmp_path):
    results = Results(tmp_path, {})
    results.add({"phase": "handicap", "arm": MAMBA, "official_ms": 30, "ours_ms": 20})
    results.add({"phase": "handicap", "arm": TRANSFORMER, "tokens": 10, "ms": {"ours": 9, "a": 4, "b": 6}})
    runs = [{"arm": name, "seconds": 10, "tokens": 4000} for name in race_arms.RIVALS]
    assert [race_handicaps.seconds(run, results) for run in runs] == [15, 8, 10]


def test_the_rivals_have_the_backbones_size_and_no_memory():
    arms = race_arms.racers(MEDIUM)
    assert arms[MAMBA].no_htm and arms[TRANSFORMER].no_htm
    assert arms[MAMBA].optimizer == arms[HYDRA].optimizer
    assert arms[TRANSFORMER].optimizer == arms[FIRST].optimizer
    assert parameter_count(arms[TRANSFORMER]) == pytest.approx(parameter_count(arms[MAMBA]), rel=0.01)


def test_a_run_scores_as_train_does_and_its_backbone_scores_worse(finished_run):
    config, summary = finished_run
    whole, backbone = (
        race_runs.train_and_score(config, config.optimizer.learning_rate, backbone_only)["bpb"]
        for backbone_only in (False, True)
    )
    assert whole == summary.val_bpb
    assert backbone > whole
