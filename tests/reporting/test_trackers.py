import json
import math
import struct
import sys

import pytest

from hydra_jax.base.errors import HydraError
from hydra_jax.reporting import trackers
from hydra_jax.reporting.trackers import Trackers

event_pb2 = pytest.importorskip("tensorboardX.proto.event_pb2")
record_writer = pytest.importorskip("tensorboardX.record_writer")

SETTINGS = {"preset": "tiny", "model": {"width": 64}, "steps": None}


@pytest.fixture
def wandb(monkeypatch, tmp_path):
    """The real library, kept from every host and from the user's folders."""
    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    monkeypatch.setenv("WANDB_X_DISABLE_STATS", "true")
    monkeypatch.setenv("WANDB_X_DISABLE_MACHINE_INFO", "true")
    for kind in ("CONFIG", "CACHE", "DATA"):
        monkeypatch.setenv(f"WANDB_{kind}_DIR", str(tmp_path / kind))
    library = pytest.importorskip("wandb")
    yield library
    library.teardown()


def events(folder):
    for path in sorted((folder / "tensorboard").iterdir()):
        content = path.read_bytes()
        while content:
            (size,) = struct.unpack_from("Q", content)
            yield event_pb2.Event.FromString(content[12 : 12 + size])
            content = content[16 + size :]


def curve(folder, name):
    """The points that TensorBoard shows: a session's start drops those from its step on."""
    points = []
    for event in events(folder):
        if event.session_log.status == event_pb2.SessionLog.START:
            points = [point for point in points if point[0] < event.step]
        points += [(event.step, value.simple_value) for value in event.summary.value if value.tag == name]
    return points


def test_tensorboard_shows_each_step_once_after_a_resume(tmp_path):
    with Trackers(tmp_path, SETTINGS, tensorboard=True, wandb=None, done=0) as first:
        for step in (1, 2, 3, 4):
            first.log({"step": step, "loss": step / 2, "skipped": 0})
            first.log({"step": step, "val_bpb": math.nan if step == 1 else 1.0})
        assert len(curve(tmp_path, "loss")) == 4  # A kill here loses nothing.
    with Trackers(tmp_path, SETTINGS, tensorboard=True, wandb=None, done=2) as second:
        second.log({"step": 3, "loss": 7.0})
    assert curve(tmp_path, "loss") == [(1, 0.5), (2, 1.0), (3, 7.0)]
    assert [step for step, _ in curve(tmp_path, "val_bpb")] == [1, 2]
    texts = [
        value.tensor.string_val[0]
        for event in events(tmp_path)
        for value in event.summary.value
        if value.tensor.string_val
    ]
    assert json.loads(texts[-1].strip(b"`")) == SETTINGS


def wandb_records(folder):
    """The records of each start, by the run's id. A short log is a header, and then each record after its own."""
    from wandb.proto.wandb_internal_pb2 import Record

    for path in folder.glob("wandb/offline-run-*/run-*.wandb"):
        content = path.read_bytes()[7:]
        while content:
            (size,) = struct.unpack_from("<H", content, 4)
            yield path.stem, Record.FromString(content[7 : 7 + size])
            content = content[7 + size :]


def test_a_resume_continues_the_same_wandb_run_and_a_fresh_start_does_not(wandb, tmp_path, caplog):
    for done, loss in (0, 1.5), (1, 2.5), (0, 3.5):
        with Trackers(tmp_path, SETTINGS, tensorboard=False, wandb="project", done=done) as tracking:
            line = {"step": done + 1, "loss": loss}
            tracking.log(line)
            assert line == {"step": done + 1, "loss": loss}
    losses, records = {}, list(wandb_records(tmp_path))
    for run, record in records:
        row = {item.key or item.nested_key[0]: json.loads(item.value_json) for item in record.history.item}
        if row:
            losses.setdefault(run, {})[row["step"]] = row["loss"]
    assert sorted(losses.values(), key=len) == [{1: 3.5}, {1: 1.5, 2: 2.5}]
    assert {record.run.project for _, record in records} == {"", "project"}
    assert any(record.metric.step_metric == "step" for _, record in records)
    assert any(item.key == "model" for _, record in records for item in record.config.update)
    assert "has stopped" not in caplog.text


def test_a_tracker_that_cannot_start_warns_and_spares_the_other(wandb, tmp_path, caplog):
    with Trackers(tmp_path, SETTINGS, tensorboard=True, wandb="no/such#name", done=0) as tracking:
        tracking.log({"step": 1, "loss": 1.0})
    assert caplog.text.count("Logging to W&B has stopped") == 1
    assert curve(tmp_path, "loss") == [(1, 1.0)]


def test_a_full_disk_warns_once_and_hides_no_error_of_the_run(tmp_path, monkeypatch, caplog):
    def fail(*_):
        raise OSError("No space left on device")

    with pytest.raises(KeyError), Trackers(tmp_path, SETTINGS, tensorboard=True, wandb=None, done=0) as tracking:
        monkeypatch.setattr(record_writer.RecordWriter, "write", fail)
        for step in range(1, 30):
            tracking.log({"step": step, "loss": 1.0})
        assert caplog.text.count("No space left") == 1
        monkeypatch.setattr(record_writer.RecordWriter, "close", fail)
        raise KeyError


def test_with_no_trackers_nothing_is_written(tmp_path):
    with Trackers(tmp_path, SETTINGS, tensorboard=False, wandb=None, done=0) as tracking:
        tracking.log({"step": 1, "loss": 1.0})
    assert not any(tmp_path.iterdir())


def test_a_missing_library_is_named_by_its_extra(tmp_path, monkeypatch):
    trackers.check(True, None)
    with pytest.raises(HydraError, match="name of a project"):
        trackers.check(False, "")
    (tmp_path / "wandb").mkdir()
    monkeypatch.setattr(sys, "path", [str(tmp_path)])
    for name in ("wandb", "tensorboardX"):
        monkeypatch.delitem(sys.modules, name, raising=False)
    trackers.check(False, None)
    with pytest.raises(HydraError, match=r"--wandb .*\[wandb\]"):
        trackers.check(False, "project")
    with pytest.raises(HydraError, match=r"\[tensorboard,wandb\]"):
        trackers.check(True, "project")
