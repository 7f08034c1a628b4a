"""Logged rates, against a simulated device and clock, and metrics.jsonl at any length."""

import json
import math
import random
import tracemalloc
import types

import numpy as np
import pytest
from micro_run import micro_config, read_metrics

from hydra_jax import HydraError
from hydra_jax.reporting import metrics, monitor, plot
from hydra_jax.reporting.display import Display
from hydra_jax.runtime import hardware
from hydra_jax.storage import metrics_file
from hydra_jax.storage.checkpoint_folder import Status
from hydra_jax.storage.run_folder import Record, to_json
from hydra_jax.training.feed import Wait

STEP_SECONDS = 0.1


class Simulation:
    """A device that runs one step at a time, and a watching thread that cannot run during `stalls`."""

    def __init__(self, stalls):
        self.now = self.device_is_free = self.watcher_is_free = 0.0
        self.stalls = stalls

    def perf_counter(self):
        return self.now

    def sleep(self, seconds):
        self.now += seconds
        self.now = max([self.now, *(end for start, end in self.stalls if start <= self.now)])

    def launch(self, seconds):
        end = self.device_is_free = max(self.now, self.device_is_free) + seconds
        return type("Result", (float,), {"is_ready": lambda _: self.now >= end})(1)

    def submit(self, watch, *arguments):
        host, self.now = self.now, max(self.now, self.watcher_is_free)
        self.sleep(0)
        seen = watch(*arguments)
        end = self.watcher_is_free = self.now
        self.now = host
        return types.SimpleNamespace(result=lambda: self.sleep(max(0, end - self.now)) or seen)


def speeds(folder, monkeypatch, *, stalls=(), pauses=(), saves=(), first=STEP_SECONDS, log_every=1):
    """Each line's speed as a share of the device's. `pauses` are the steps at whose line the host takes a second."""
    world, config = Simulation(stalls), micro_config("", "", log_every=log_every)
    monkeypatch.setattr(monitor, "time", world)
    monkeypatch.setattr(monitor, "ThreadPoolExecutor", lambda _: world)
    monkeypatch.setattr(hardware, "peak_flops", lambda device: 1e12)
    file = metrics_file.MetricsFile(folder / "metrics.jsonl", 0)
    file.listeners.append(lambda line: world.sleep(line["step"] in pauses))
    watcher = monitor.Monitor(Record(config, 12, {}, None), file, Display(quiet=True), 0.0, Status())
    for step in range(1, 13):
        result = world.launch(first if step == 1 else STEP_SECONDS)
        watcher.add(monitor.Launched(step, {"loss": result, "grad_norm": 1.0}, 1.0, *Wait()))
        if step in (*saves, 12):
            watcher.wait()
            world.sleep(5)
            watcher.start_clock()
    return [line["tokens_per_s"] * STEP_SECONDS / config.tokens_per_step for line in read_metrics(folder)]


def test_steady_steps_log_the_devices_speed_around_saves(tmp_path, monkeypatch):
    assert speeds(tmp_path, monkeypatch, saves=[4, 5]) == pytest.approx([1] * 12, rel=0.01)


def test_a_step_whose_end_is_seen_late_does_not_speed_up_the_next(tmp_path, monkeypatch):
    logged = speeds(tmp_path, monkeypatch, stalls=[(0.299, 0.39)])  # Step 4 ends 0.01 s after step 3 is seen to.
    assert logged == pytest.approx([1, 1, 1 / 1.9, *[1] * 9], rel=0.02)


def test_no_stall_or_pause_gives_a_speed_that_the_device_cannot_reach(tmp_path, monkeypatch):
    for rng in map(random.Random, range(30)):
        first = rng.choice([STEP_SECONDS, 3])
        starts = [first + rng.uniform(-0.1, 1.5) for _ in range(4)]
        stalls = [(start, start + rng.uniform(0, 0.3)) for start in starts]
        events = {name: rng.sample(range(1, 13), 2) for name in ("pauses", "saves")}
        logged = speeds(tmp_path, monkeypatch, stalls=stalls, first=first, log_every=rng.choice([1, 1, 3]), **events)
        assert max(logged) <= 1 / (1 - monitor.TIMING_ERROR)


def line(step, **changes):
    speed = {"tokens_per_s": 10.0, "mfu": 0.1, "data_wait": 0.0, "peak_memory_gib": 1.0}
    return to_json({"step": step, "loss": 1 / step, "tokens": 10 * step, **speed, **changes})


@pytest.mark.parametrize("block", [1, 100, 1000])
def test_a_resume_keeps_the_bytes_up_to_its_step(tmp_path, monkeypatch, block):
    monkeypatch.setattr(metrics_file, "BLOCK_BYTES", block)
    path, lines = tmp_path / "metrics.jsonl", [line(step) for step in range(1, 7)]
    for step in range(8):
        path.write_bytes(b"".join(lines) + b'\0\0\n[1]\n{"step": "x"}\n' + line(7)[:-1])
        metrics_file.MetricsFile(path, step)
        assert path.read_bytes() == b"".join(lines[:step])
        assert metrics_file.last_line(path) == (json.loads(lines[:step][-1]) if step else {})


@pytest.mark.parametrize("block", [1, 400, 10_000])
@pytest.mark.parametrize(
    "garbage", [b"", b"\0\0\0\n", b"null\n", b'{"step": 2, "lo\n', b'{"loss": "x"}\n', b"{\xff\0\n"]
)
def test_the_summary_weighs_lines_by_their_time_and_skips_garbled_ones(tmp_path, monkeypatch, block, garbage):
    monkeypatch.setattr(metrics, "BLOCK_BYTES", block)
    lines = [
        line(1, tokens_per_s=2, data_wait=0.2, seconds_to_first_step=9.0),  # 5 s
        line(2, peak_memory_gib=3.0),  # 1 s
        to_json({"step": 2, "val_bpb": 2.5, "val_loss": 4.0}),
        line(4, tokens_per_s=5.0, mfu=0.05, data_wait=0.5, loss=math.nan),  # 4 s
    ]
    (path := tmp_path / "metrics.jsonl").write_bytes(garbage + garbage.join(lines))
    assert metrics.figures(path, (curves := plot.Curves(4)).add) == pytest.approx(
        {"tokens": 40, "loss": 0.5, "val_bpb": 2.5, "seconds_to_first_step": 9, "peak_memory_gib": 3}
        | {"tokens_per_s": 30 / 5, "mfu": 0.06, "data_wait": 3 / 10}
    )
    assert [curve.tolist() for curve in curves.points()] == [[[1, 2], [1, 0.5]], [[2], [4]]]
    path.write_bytes(garbage + lines[2])
    with pytest.raises(HydraError, match="is lost, so there is no summary"):
        metrics.figures(path)


def test_a_long_file_is_never_in_memory_and_its_plot_is_averaged(tmp_path, monkeypatch):
    for reader in (metrics, metrics_file):
        monkeypatch.setattr(reader, "BLOCK_BYTES", 1 << 14)
    (path := tmp_path / "metrics.jsonl").write_bytes(b"".join(line(step, loss=step) for step in range(1, 20_001)))
    metrics.figures(path)  # Arrow imports modules at its first use.
    tracemalloc.start()
    try:
        metrics_file.MetricsFile(path, 20_000)
        tokens = metrics.figures(path, (curves := plot.Curves(20_000)).add)["tokens"]
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < path.stat().st_size / 4
    assert tokens == 200_000
    np.testing.assert_array_equal(curves.points()[0], [np.arange(5.5, 20_000, 10)] * 2)
