"""What a mirror holds after each kind of failure. The checkpoints are a few bytes, since nothing here loads them."""

import contextlib
import dataclasses
import itertools
import json
import shutil
import signal
import threading
import time
from functools import partial
from pathlib import Path

import pytest
from s3_server import s3 as s3

import hydra_jax
from hydra_jax import HydraError
from hydra_jax.base import checksums, remote
from hydra_jax.base.errors import OutageError
from hydra_jax.storage import checkpoint_folder, mirror, model_path, restoring
from hydra_jax.storage.checkpoint_folder import Status, steps_in
from hydra_jax.storage.mirror_folder import MirrorFolder, Owner, TakenError
from hydra_jax.storage.mirror_worker import Copier
from hydra_jax.storage.run_folder import Record, check_resumable

OWNER = Owner("a run", 1)
CONFIG = hydra_jax.preset("tiny", keep_checkpoints=1, outage_seconds=30)


def save(folder, step, bpb=None, keep=9, weights=None):
    hidden = checkpoint_folder.partial_path(folder, step)
    for name in ("weights/d", "optimizer/d"):
        (hidden / name).parent.mkdir(parents=True)
        (hidden / name).write_text(weights or f"{name} of step {step}")
    checkpoint_folder.complete(hidden, Status(val_bpb=bpb))
    with (folder / "metrics.jsonl").open("a") as file:
        print(json.dumps({"step": step}), file=file)
    checkpoint_folder.publish(hidden, folder, step, keep)


def files_of(folder):
    found = {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}
    return {name: content for name, content in found.items() if name != "mirror.json"}


def copy(there, folder, keep=9, owner=OWNER, copier=None):
    copier = copier or Copier(there, folder, owner, has_claimed=False)
    while copier.advance(steps_in(folder), keep):
        pass
    return copier


def restored(there, folder):
    folder.mkdir(exist_ok=True)
    restoring.restore(there, folder, OWNER, lambda note: None)
    return folder


@contextlib.contextmanager
def mirroring(url, folder, config=CONFIG):
    folder.mkdir(exist_ok=True)
    copier = mirror.Mirror(mirror.connect(url, folder), folder, config, print)
    copier.restore(print)
    with copier:
        yield copier


def failing_after(allowed, url):
    """A mirror that takes only so many writes and deletions."""
    there, changes = MirrorFolder(remote.connect(url)), itertools.count()

    def change(real, *arguments):
        if next(changes) >= allowed:
            raise ConnectionError
        real(*arguments)

    there.remote._put, there.remote._remove = partial(change, there.remote._put), partial(change, there.remote._remove)
    return there


def wait_for(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


@pytest.fixture
def run(tmp_path):
    (folder := tmp_path / "run").mkdir()
    (folder / "config.json").write_text(json.dumps(Record(CONFIG, 9, {}, None).to_json()))
    (folder / "tokenizer.json").write_text("{}")
    return folder


@pytest.fixture
def disk(tmp_path, monkeypatch):
    monkeypatch.setattr(remote, "FIRST_WAIT", 0.01)
    return MirrorFolder(remote.connect((tmp_path / "the mirror [1]").as_uri()))


@pytest.fixture
def disk_path(tmp_path):
    return tmp_path / "the mirror [1]"


@pytest.fixture(params=["file", "s3", "hf"])
def there(request, monkeypatch):
    if request.param == "file":
        return request.getfixturevalue("disk")
    server = request.getfixturevalue("s3" if request.param == "s3" else "hub")
    monkeypatch.setenv("HF_TOKEN", "hf_dummy_token")
    return MirrorFolder(remote.connect(f"{server.url}/runs/a" if request.param == "s3" else "hf://me/runs/a"))


def test_an_empty_folder_gets_the_run_with_its_newest_and_its_best_checkpoint(there, run, tmp_path):
    for name in ("tensorboard/events", "wandb/id", "wandb/debug.log", "keys.txt", ".hidden"):
        (run / name).parent.mkdir(exist_ok=True)
        (run / name).write_text(name)
    copier = None
    for step, bpb in ((1, 1.0), (2, 2.0), (10, None), (11, 3.0)):
        save(run, step, bpb, keep=2)
        copier = copy(there, run, keep=2, copier=copier)
    assert sorted(there.copies()) == there.steps() == [1, 10, 11]
    left = ("checkpoints/10/", "wandb/debug.log", "keys.txt", ".hidden")
    wanted = {name: content for name, content in files_of(run).items() if not name.startswith(left)}
    assert files_of(restored(there, tmp_path / "new")) == wanted

    assert files_of(model_path.fetch(there.url)).keys() == {"weights/d", "tally.json", "checksums.json"}
    assert (model_path.fetch(f"{there.url}/checkpoints/1", ()) / "optimizer/d").read_text() == "optimizer/d of step 1"
    with pytest.raises(HydraError, match=r"no whole checkpoint of step 2 .* \[1, 10, 11]"):
        model_path.fetch(f"{there.url}/checkpoints/2")


def test_the_hub_gets_a_private_repository_and_few_commits(hub, run, monkeypatch):
    there = MirrorFolder(remote.connect("hf://me/run"))
    save(run, 1)
    with pytest.raises(HydraError, match="set HF_TOKEN"):
        copy(there, run)
    monkeypatch.setenv("HF_TOKEN", "hf_dummy_token")
    copy(there := MirrorFolder(remote.connect("hf://me/run")), run)
    assert "me/run" in hub.private
    assert [request.route for request in hub.requests].count("commit") == 4  # Its owner, the run, step 1, checksums.
    links = iter(["expired"])
    hub.fault = lambda request: next(links, None) if request.path.endswith("weights/d") else None
    assert (model_path.fetch("hf://me/run") / "weights/d").read_text() == "weights/d of step 1"
    assert next(links, None) is None


def test_wherever_a_copy_stops_the_mirror_has_a_whole_checkpoint_and_catches_up(disk, disk_path, run, tmp_path):
    save(run, 1)
    copy(disk, run)
    before = shutil.copytree(disk_path, tmp_path / "before")
    save(run, 2, keep=1)
    found = set()
    for allowed in itertools.count():
        shutil.rmtree(disk_path)
        shutil.copytree(before, disk_path)
        with contextlib.suppress(OutageError):
            copy(failing_after(allowed, disk.url), run, keep=1)
            break
        assert not any(checksums.damage(disk_path / f"checkpoints/{step}") for step in disk.steps())
        (step,) = steps_in(new := restored(disk, tmp_path / f"new{allowed}"))
        assert f'"step": {step}' in (new / "metrics.jsonl").read_text()
        found.add(tuple(disk.steps()))
        copy(disk, run, keep=1)
        assert files_of(disk_path) == files_of(run)
    assert found == {(1,), (1, 2), (2,)}


def test_half_of_an_earlier_starts_copy_is_not_mixed_into_the_next(disk, disk_path, run):
    save(run, 1, weights="first start, 19 byte")
    copy(disk, run)
    disk.retract(1)
    (disk_path / "checkpoints/1/weights/stale").write_text("stale")
    shutil.rmtree(run / "checkpoints")
    save(run, 1, weights="later start, 19 byte")
    copy(disk, run)
    assert files_of(disk_path) == files_of(run)


@pytest.mark.parametrize("name", ["weights/d", "checksums.json"])
@pytest.mark.parametrize("content", [None, "cut", "weights/d of step 3"])
def test_a_damaged_copy_gives_way_to_the_one_before(disk, disk_path, run, tmp_path, caplog, name, content):
    save(run, 1), save(run, 2)
    copy(disk, run)
    path = disk_path / "checkpoints/2" / name
    path.unlink() if content is None else path.write_text(content)
    assert model_path.fetch(disk.url).name == "1"
    assert steps_in(restored(disk, tmp_path / "new")) == disk.steps() == [1]
    assert ("checkpoints/2 is damaged" in caplog.text) == (content is not None or name != "checksums.json")
    copy(disk, run)
    assert files_of(disk_path) == files_of(run)


def test_with_no_whole_copy_the_run_does_not_begin_again_over_it(disk, disk_path, run, tmp_path):
    save(run, 1)
    copy(disk, run)
    (disk_path / "checkpoints/1/weights/d").write_text("cut")
    with pytest.raises(HydraError, match=r"no whole checkpoint.*weights/d does not match"):
        restored(disk, tmp_path / "new")
    copy(disk, run)  # The machine that still has it mends it.
    assert files_of(disk_path) == files_of(run)


def test_a_checkpoint_that_is_damaged_here_is_neither_copied_nor_kept_in_place_of_the_mirrors(disk, run):
    save(run, 1)
    copy(disk, run, keep=1)
    (run / "checkpoints/1/weights/d").write_text("rot")
    assert checkpoint_folder.newest_whole(restored(disk, run)) == 1
    save(run, 2, keep=1)
    (run / "checkpoints/2/weights/d").write_text("rot")
    assert "not copied, since it is damaged" in copy(disk, run, keep=1).warnings[0]
    assert disk.steps() == [1]


def test_the_last_word_is_what_the_mirror_holds(disk, run, monkeypatch, caplog, capsys):
    def ask_worker(self):
        copier = copy(disk, run, keep=1, owner=self._owner)
        return {"more": False, "whole": copier.whole}

    monkeypatch.setattr(mirror.Mirror, "_ask_worker", ask_worker)
    save(run, 1)
    with mirroring(disk.url, run):
        pass
    assert "is up to date" in capsys.readouterr().out
    copier = mirror.Mirror(disk, run, CONFIG, print)
    copier.restore(print)
    save(run, 2, keep=1)
    (run / "checkpoints/2/weights/d").write_text("rot")
    with copier:
        pass
    assert caplog.messages[-1] == f"The mirror {disk.url} has step 1, and lacks step 2."
    shutil.rmtree(run / "checkpoints")
    with mirror.Mirror(disk, run, CONFIG, print):
        pass
    assert caplog.messages[-1] == f"The mirror {disk.url} has step 1, and is ahead of {run}."
    assert "is up to date" not in capsys.readouterr().out


def test_a_mirror_that_is_ahead_is_left_alone_and_then_fetched(disk, disk_path, run, tmp_path):
    save(run, 1)
    behind = shutil.copytree(run, tmp_path / "behind")
    save(run, 2)
    copy(disk, run)
    assert "ahead of this machine" in copy(disk, behind, keep=1).warnings[0]
    assert files_of(disk_path) == files_of(run) == files_of(restored(disk, behind))


def test_only_the_latest_start_of_the_same_run_may_write(disk, disk_path, run):
    save(run, 1)
    copier, before = copy(disk, run), files_of(run)
    save(run, 2, keep=1)
    for owner, message in ((Owner("a run", 2), "started elsewhere"), (Owner("other", 1), "another run")):
        disk.claim(owner)
        with pytest.raises(TakenError, match=message):
            copy(disk, run, copier=copier)
    with pytest.raises(HydraError, match="mirror of another run"), mirroring(disk.url, run):
        pass
    (disk_path / "mirror.json").unlink()
    with pytest.raises(HydraError, match="holds files but no mirror"), mirroring(disk.url, run):
        pass
    assert files_of(disk_path) == before


def test_a_claim_that_is_made_while_the_run_opens_is_seen(disk, disk_path, run, monkeypatch):
    monkeypatch.setattr(mirror.Mirror, "_ask_worker", lambda self: {"more": False, "whole": []})

    def start(meanwhile):
        copier = mirror.Mirror(disk, run, CONFIG, print)
        copier.restore(print)
        disk.claim(meanwhile)
        with copier:
            pass

    with pytest.raises(TakenError, match="another run"):
        start(OWNER)
    assert disk.owner() == OWNER
    start(Owner("a run", 2))
    assert disk.owner() == Owner("a run", 3)
    assert (run / "mirror.json").read_bytes() == (disk_path / "mirror.json").read_bytes()


def test_of_two_runs_that_both_find_the_place_free_the_second_is_refused(there, run, monkeypatch):
    assert there.claim_if_free(first := Owner("first", 1)) == first
    save(run, 1)
    for start in (mirror.Mirror(there, run, CONFIG, print)._take_over, partial(copy, there, run)):
        looks = iter([lambda: None, partial(MirrorFolder.owner, there)])
        monkeypatch.setattr(there, "owner", lambda looks=looks: next(looks)())
        with pytest.raises(TakenError, match="another run"):
            start()
    assert (MirrorFolder.owner(there), there.remote.entries()) == (first, {"mirror.json"})


def test_the_hub_refuses_a_claim_that_another_overtakes(hub, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "hf_dummy_token")
    slow, fast = (MirrorFolder(remote.connect("hf://me/run")) for _ in range(2))
    monkeypatch.setattr(slow.remote, "entries", lambda: fast.claim(OWNER) or set())
    monkeypatch.setattr(slow, "owner", fast.owner)
    assert slow.claim_if_free(Owner("slow", 1)) == fast.owner() == OWNER


def test_a_store_with_no_exclusive_write_can_still_be_claimed(s3, disk, monkeypatch):
    def no_links(*_):
        raise PermissionError

    statuses = iter([501])
    s3.fault = lambda method, path: next(statuses, None) if method == "PUT" else None
    monkeypatch.setattr(Path, "hardlink_to", no_links)
    for there in (disk, MirrorFolder(remote.connect(s3.url))):
        assert there.claim_if_free(OWNER) == there.owner() == OWNER


def test_a_start_that_loses_the_mirror_after_a_copy_prunes_nothing(disk, run, monkeypatch):
    save(run, 1)
    copier = copy(disk, run)
    save(run, 2, keep=1)
    send = copier._send_checkpoint
    monkeypatch.setattr(copier, "_send_checkpoint", lambda *args: (send(*args), disk.claim(Owner("other", 1))))
    with pytest.raises(TakenError):
        copy(disk, run, keep=1, copier=copier)
    assert disk.steps() == [1, 2]


def test_a_mirror_that_is_ahead_with_other_settings_does_not_replace_the_folders_files(disk, run, tmp_path):
    (run / "tokenizer.json").unlink()
    (run / "mirror.json").write_bytes(OWNER.to_json())
    other = shutil.copytree(run, tmp_path / "begun again")
    (other / "config.json").write_text(json.dumps(Record(dataclasses.replace(CONFIG, seed=1), 9, {}, None).to_json()))
    save(run, 1), save(other, 2)
    copy(disk, other)
    before = files_of(run)
    with pytest.raises(HydraError, match="--seed was 1, is 0"):
        mirror.Mirror(disk, run, CONFIG, print).restore(lambda stored, *_: check_resumable(stored.config, CONFIG, None))
    assert files_of(run) == before


@pytest.mark.parametrize(
    ("content", "message"),
    [('{"format": 2}', "Upgrade hydra-jax"), ('{"format": 1}', "damaged"), ("[]", "damaged"), ("", "damaged")],
)
def test_a_newer_or_damaged_mirror_is_refused(disk, run, content, message):
    disk.remote.put({"mirror.json": content.encode()})
    with pytest.raises(HydraError, match=message), mirroring(disk.url, run):
        pass
    with pytest.raises(HydraError, match=message):
        model_path.fetch(disk.url)


def test_an_outage_and_a_stalled_copy_hold_up_no_save_and_are_caught_up(s3, run, tmp_path, caplog):
    there, stalled, released = MirrorFolder(remote.connect(s3.url)), threading.Event(), threading.Event()

    def stall(method, path):
        if method == "PUT" and "/checkpoints/" in path:
            stalled.set()
            released.wait(120)

    save(run, 1)
    s3.fault = lambda method, path: 500
    with mirroring(s3.url, run) as copier:
        assert "The run goes on, and the mirror catches up" in caplog.text
        save(run, 2, keep=1), copier.copy_soon()
        s3.fault = stall
        assert stalled.wait(120)
        save(run, 3, keep=1), copier.copy_soon()
        assert steps_in(run) == [2, 3]  # Pruning has spared the one that is being copied.
        assert there.steps() == []
        released.set()
        wait_for(lambda: 3 in there.steps())
        copier._worker.kill()
        save(run, 4, keep=1)
    assert steps_in(run) == sorted(there.copies()) == [4]
    assert files_of(restored(there, tmp_path / "new")) == files_of(run)
    assert "dummy-" not in caplog.text
    assert "Credential=***/" in caplog.text


def test_a_run_that_ends_in_an_outage_says_so_and_its_next_start_copies_the_rest(disk, disk_path, run, caplog):
    with mirroring(disk.url, run, dataclasses.replace(CONFIG, outage_seconds=0)) as copier:
        wait_for(lambda: copier._served)
        away = disk_path.rename(disk_path.with_name("unmounted"))
        save(run, 1)
    assert "is behind: keep" in caplog.text
    assert not disk_path.exists()
    away.rename(disk_path)
    with pytest.raises(SystemExit), mirroring(disk.url, run) as copier:
        wait_for(disk.steps)
        copier._worker.send_signal(signal.SIGTERM)  # A scheduler sends it to every process.
        save(run, 2, keep=1)
        raise SystemExit(143)
    assert files_of(disk_path) == files_of(run)
    assert "has failed" not in caplog.text


def test_a_slow_copy_after_an_outage_is_waited_for_at_the_end(disk, run, monkeypatch):
    replies = iter([{"error": "Out of reach."}])

    def ask_worker(self):
        if reply := next(replies, None):
            return reply
        time.sleep(0.3)
        return {"more": False, "whole": []}

    monkeypatch.setattr(mirror.Mirror, "_ask_worker", ask_worker)
    with mirroring(disk.url, run, dataclasses.replace(CONFIG, outage_seconds=0)) as copier:
        wait_for(lambda: copier._failures)
    assert copier._served == copier._asked


def test_an_empty_folder_waits_for_the_mirror_and_never_begins_without_it(s3, run):
    failures = iter([500, 500])
    s3.fault = lambda method, path: next(failures, None)
    copier = mirror.Mirror(mirror.connect(s3.url, run), run, CONFIG, print)
    copier.restore(print)
    s3.fault = lambda method, path: 403 if method == "PUT" else None
    with pytest.raises(HydraError, match=r"Cannot write to .* set AWS_ACCESS_KEY_ID"), copier:
        pass
    s3.fault = lambda method, path: 500
    with pytest.raises(OutageError), mirroring(s3.url, run, dataclasses.replace(CONFIG, outage_seconds=0)):
        pass
    s3.fault = None
    with pytest.raises(HydraError, match="bucket must exist"), mirroring("s3://no-such-bucket/run", run):
        pass


def test_a_fetched_model_is_fetched_once_and_serves_through_an_outage(s3, run, caplog):
    there = MirrorFolder(remote.connect(s3.url))
    save(run, 1)
    copier = copy(there, run)
    first = model_path.fetch(s3.url)
    s3.requests.clear()
    assert model_path.fetch(s3.url) == first
    assert not [path for _, path in s3.requests if "/weights/" in path]
    save(run, 2)
    copy(there, run, copier=copier)
    second = model_path.fetch(s3.url)
    assert (second.name, first.exists()) == ("2", False)
    s3.fault = lambda method, path: 500
    assert model_path.fetch(s3.url) == second
    assert "Using the copy that was fetched earlier" in caplog.text


@pytest.mark.parametrize(
    "spec",
    ["", "s3:/bucket/run", "s3://", "s3://bucket/../a", "https://host/a", "hf://name", "file://relative", "s3://b/a?b"],
)
def test_a_place_that_cannot_be_a_mirror_is_refused(spec, run):
    with pytest.raises(HydraError, match="file:///PATH"):
        mirror.connect(spec, run)


@pytest.mark.parametrize("spec", [".", "inside", ".."])
def test_a_mirror_may_not_overlap_its_run(spec, run):
    with pytest.raises(HydraError, match="overlap"):
        mirror.connect(str(Path(run, spec)), run)


@pytest.mark.parametrize(("url", "extra"), [("s3://bucket/run", "s3"), ("gs://bucket/run", "gcs")])
def test_a_missing_client_is_named(url, extra, monkeypatch):
    monkeypatch.setattr("importlib.util.find_spec", lambda name: None)
    with pytest.raises(HydraError, match=rf"needs {extra}fs.*\[{extra}]"):
        remote.connect(url)
