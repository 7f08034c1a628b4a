"""Settings that are absurdly large or small either work, or are refused with their limit."""

import dataclasses
import math
import types

import pytest
from micro_run import MICRO_MODEL, exact_metrics, micro_config

import hydra_jax
from hydra_jax import HydraError, preset
from hydra_jax.cli import main
from hydra_jax.config import from_dict
from hydra_jax.runtime.sharding import ONE_DEVICE
from hydra_jax.training import budget, capacity


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--steps 1e19", "--steps must be at most 1,000,000,000,000,000,000"),
        ("--tokens 1e30", "--tokens must be at most 2,048,000,000,000,000,000,000"),
        ("--seconds 1e300", "--seconds must be at most 1,000,000,000,000,000,000"),
        ("--seconds inf", "--seconds must be finite"),
        ("--dry-run --tokens-per-parameter 1e308", "--tokens-per-parameter must be at most"),
        ("--dry-run --batch 1e12", "at most 500,000,000 tokens"),
        ("--length 1e12", "at most 500,000,000 tokens"),
        ("--model.layers 1e9", "--model.layers must be at most 4,096"),
        ("--model.width 1e12", "--model.width must be at most 1,048,576"),
        ("--model.vocab-size 1e12", "--model.vocab-size must be at most 67,108,864"),
        ("--model.pattern MA --model.window 1e12", "--model.window must be at most 2,147,483,647"),
        ("--mesh 100000xcpu --batch 1e5", "at most 4096xcpu"),
        ("--mesh 1000000xH200", "between 1 and 999,999"),
        ("--coordinator localhost:1 --hosts 1e12 --host-index 0", "--hosts must be at most 999,999"),
        ("--coordinator localhost:99999 --hosts 2 --host-index 0", "at most 65535"),
        ("--dry-run --fsdp 1e12", "must divide the number of devices"),
        pytest.param(f"--micro-batch {10**400}", "--micro-batch must be at most 1.8e+308", id="400 digits"),
    ],
)
def test_a_setting_past_its_limit_is_refused(tmp_path, monkeypatch, capsys, arguments, message):
    monkeypatch.chdir(tmp_path)
    assert main(arguments.split()) == 1
    assert message in capsys.readouterr().err
    assert not list(tmp_path.iterdir())


def test_a_stored_setting_past_its_limit_still_opens():
    config = from_dict(dataclasses.asdict(preset("tiny")) | {"steps": 10**30})
    assert config.steps == 10**30
    with pytest.raises(HydraError, match="--steps must be at most"):
        dataclasses.replace(config, seed=1)


@pytest.mark.parametrize(
    ("changes", "steps"), [({"tokens": 2048 * 10**17 + 1}, 10**17 + 1), ({"tokens_per_parameter": 5e-324}, 1)]
)
def test_a_budget_is_rounded_up_at_any_size(changes, steps):
    assert budget.counted_steps(preset("tiny", model=MICRO_MODEL, length=256, **changes)) == steps


def test_passes_are_the_fewest_equal_parts():
    for rows in range(1, 40):
        for most in (1, 2, 5, 16, 10**30):
            fewest = next(n for n in range(1, rows + 1) if rows % n == 0 and rows // n <= most)
            assert preset("tiny", batch=rows, micro_batch=most).passes == fewest
    assert preset("tiny", batch=499_999_993, length=1).passes == 499_999_993  # A prime.


@pytest.mark.parametrize(
    ("shape", "changes", "message"),
    [
        ({"width": 2**20}, {}, "The model needs at least .* Lower the --model sizes"),
        ({"width": 4096}, {"length": 2**28, "no_htm": True, "batch": 1}, "A pass needs .* --length"),
        ({"vocab_size": 2**22}, {"length": 2**17, "loss_chunk": 10**12}, "The loss needs .* --loss-chunk"),
        ({"width": 1024, "pattern": "A", "window": 2**30}, {}, "cache needs at least 8,192.0 GiB .* --model.window"),
    ],
)
def test_a_run_that_no_device_holds_is_refused(shape, changes, message):
    config = preset("tiny", model=dataclasses.replace(MICRO_MODEL, **shape), **changes)
    with pytest.raises(HydraError, match=message):
        capacity.check_fits(config, ONE_DEVICE)


def test_an_allocator_that_reports_no_limit_refuses_no_small_run(monkeypatch):
    device = types.SimpleNamespace(memory_stats=lambda: {"bytes_limit": 0})
    monkeypatch.setattr(capacity, "default_device", lambda: device)
    capacity.check_fits(preset("tiny"), ONE_DEVICE)
    with pytest.raises(HydraError, match="The model needs"):
        capacity.check_fits(preset("tiny", model=dataclasses.replace(MICRO_MODEL, width=2**20)), ONE_DEVICE)


def test_the_longest_run_trains_with_every_cap_out_of_reach(micro_corpus, tmp_path, capsys):
    class Enough(Exception):
        pass

    def stop(line):
        if line["step"] == 2:
            raise Enough

    caps = ["micro_batch", "loss_chunk", "streams", "val_every", "val_bytes", "checkpoint_every", "keep_checkpoints"]
    caps = dict.fromkeys([*caps, "max_skips", "profile_steps"], 1e30)
    config = micro_config(micro_corpus, tmp_path, steps=1e18, no_htm=True, outage_seconds=math.inf, **caps)
    with pytest.raises(Enough):
        hydra_jax.train(config, on_metrics=stop)
    assert [math.isfinite(line["loss"]) for line in exact_metrics(tmp_path)[:2]] == [True, True]
    assert " years left" in capsys.readouterr().err


def test_the_largest_step_can_be_traced_in_one_pass():
    model = dataclasses.replace(MICRO_MODEL, vocab_size=2**26)
    plan = hydra_jax.dry_run(preset("tiny", model=model, batch=8, length=62_500_000, steps=1))
    assert plan.passes == "1 per step, of 8 x 62500000 tokens on each device"
