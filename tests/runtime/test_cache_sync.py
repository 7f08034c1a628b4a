import logging
import threading
import time
from pathlib import Path

import jax
import numpy as np
import pytest
from huggingface_hub import constants
from jax.experimental.compilation_cache import compilation_cache

from hydra_jax.base import cache
from hydra_jax.base.errors import HydraError
from hydra_jax.config.htm import RetinaConfig
from hydra_jax.data import DataConfig, Tokenizer, make_tokenizer, open_corpus
from hydra_jax.htm import Retina, retina_for
from hydra_jax.runtime import cache_sync, compilation
from hydra_jax.runtime.cache_sync import CacheSync

REPO = "owner/cache"
HUB = f"hf://{REPO}"


@pytest.fixture(autouse=True)
def machine(tmp_path, monkeypatch, hub):
    """`machine(name)` moves to the caches of that machine, and returns their folder."""
    monkeypatch.setenv("HF_TOKEN", "secret")
    monkeypatch.setenv("HF_HOME", str(tmp_path / "hf"))
    monkeypatch.delenv("HF_HUB_DISABLE_IMPLICIT_TOKEN", raising=False)
    monkeypatch.delenv("HF_HUB_DISABLE_XET", raising=False)
    names = "jax_compilation_cache_dir", "jax_persistent_cache_min_compile_time_secs"
    before = {name: getattr(jax.config, name) for name in names}
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)

    def move(name, programs=None):
        monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / name))
        jax.config.update("jax_compilation_cache_dir", programs)
        compilation_cache.reset_cache()
        return tmp_path / name / "hydra-jax"

    move("first")
    yield move
    for name, value in before.items():
        jax.config.update(name, value)
    compilation_cache.reset_cache()


@pytest.fixture
def built(monkeypatch):
    """The names of the things that were made, and not taken from a cache."""
    names, train = [], Tokenizer.train

    def train_tokenizer(*arguments):
        names.append("tokenizer")
        return train(*arguments)

    def build_retina(tokens, *, vocab_size, config, **_):
        names.append("retina")
        return Retina(np.arange(vocab_size, dtype=np.uint16)[:, None], config)

    def hear(event, **_):
        if event == "/jax/compilation_cache/cache_misses":
            names.append("program")

    monkeypatch.setattr(Tokenizer, "train", train_tokenizer)
    monkeypatch.setattr(Retina, "build", build_retina)
    jax.monitoring.register_event_listener(hear)
    yield names
    jax.monitoring.unregister_event_listener(hear)


@pytest.fixture(scope="module")
def corpus(tmp_path_factory):
    return corpus_in(tmp_path_factory.mktemp("texts"), "apple")


def corpus_in(folder, word):
    for name in ("train", "val"):
        (folder / f"{name}.txt").write_text(f"an {word} to {name} on " * 20)
    return open_corpus(DataConfig(data=str(folder)))


def run_program(factor=3):
    assert float(jax.jit(lambda x: x * factor)(np.float32(2))) == 2 * factor


def work(corpus):
    tokenizer = make_tokenizer(corpus, 260)
    retina = retina_for(corpus, tokenizer, RetinaConfig(sample_bytes=0))
    run_program()
    return tokenizer.digest, retina.digest


def use(name):
    """Stands in for building a cached file."""
    path = cache.folder("retinas") / f"{name}.npz"
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(name)
    cache.note_use(path)


def files(folder):
    return {path.relative_to(folder).as_posix(): path for path in folder.rglob("*") if path.is_file()}


def warnings_in(caplog):
    return [record.getMessage() for record in caplog.records if record.levelno >= logging.WARNING]


def test_a_tokenizer_is_cached_by_its_data_and_size(corpus, built, tmp_path, machine, caplog):
    first = make_tokenizer(corpus, 260)
    built.clear()
    assert make_tokenizer(corpus, 260).digest == first.digest and not built
    assert make_tokenizer(corpus, 261).vocab_size == 261
    assert make_tokenizer(corpus_in(tmp_path, "zzzzz"), 260).digest != first.digest

    (tmp_path / "a file").touch()
    machine("a file")
    assert make_tokenizer(corpus, 260).digest == first.digest
    assert "not cached for other runs" in caplog.text


@pytest.mark.parametrize("on_hub", [True, False])
def test_a_second_machine_builds_nothing_and_sends_nothing(on_hub, hub, corpus, built, machine, tmp_path, caplog):
    remote = HUB if on_hub else str(tmp_path / "new" / "shared")
    with CacheSync(remote):
        made = work(corpus)
    assert built == ["tokenizer", "retina", "program"]
    stored = hub.newest(REPO) if on_hub else files(Path(remote))
    assert sorted(name.rpartition("/")[0] for name in stored) == ["v1/retinas", "v1/tokenizers", "v1/xla"]
    assert (REPO in hub.private) == on_hub
    inodes = [path.stat().st_ino for path in stored.values()]

    machine("second", programs=str(tmp_path / "elsewhere"))
    with CacheSync(remote):
        assert work(corpus) == made
    assert len(built) == 3 and len(files(tmp_path / "elsewhere")) == 1
    assert len(hub.received) == 3 * on_hub and inodes == [path.stat().st_ino for path in stored.values()]
    assert not warnings_in(caplog)


def test_of_a_warm_cache_only_what_the_run_used_is_sent(corpus, built, tmp_path):
    compilation.enable_cache()
    work(corpus)
    wanted = {f"v1/{name}" for name in files(tmp_path / "first" / "hydra-jax")}
    make_tokenizer(corpus, 262)
    run_program(factor=4)
    built.clear()
    with CacheSync(str(tmp_path / "shared")):
        work(corpus)
    assert not built and set(files(tmp_path / "shared")) == wanted and len(wanted) == 3


@pytest.mark.filterwarnings("ignore:Error reading persistent compilation cache")
def test_damaged_files_are_built_again_and_replaced_everywhere(corpus, built, machine, tmp_path):
    shared = tmp_path / "shared"
    with CacheSync(str(shared)):
        made = work(corpus)
    for path in files(shared).values():
        path.write_bytes(path.read_bytes()[:100])
    for name, expected in ("second", ["tokenizer", "retina", "program"]), ("second", []), ("third", []):
        machine(name)
        built.clear()
        with CacheSync(str(shared)):
            assert work(corpus) == made
        assert built == expected


def test_watching_jax_shows_none_of_its_debug_log(caplog):
    compilation.enable_cache()
    run_program()
    assert not caplog.records
    with caplog.at_level(logging.DEBUG, "jax"):
        run_program()
    assert "cache hit" in caplog.text


def test_only_missing_files_with_proper_names_are_fetched(hub, tmp_path, caplog):
    (content := tmp_path / "content").write_text("fetched")
    strays = ["../../a-cache", "xla/../../../a-cache", f"xla/{tmp_path}/a-cache", "xla/..", "xla/.lockfile", "xla/a.py"]
    strays += ["xla/a/b-cache", "xla/..\\a-cache", "xla/a-cache\n", "other/a-cache", "tokenizers/../a.json"]
    names = [f"v1/{name}" for name in (*strays, "xla/new-cache", "retinas/aa.npz", "retinas/bb.npz")]
    hub.publish(REPO, dict.fromkeys([*names, f"{tmp_path}/a-cache", "v2/xla/newer-cache"], content))
    use("aa")
    (cache.folder("retinas") / "bb.npz").symlink_to(tmp_path / "outside")
    before = set(files(tmp_path))

    with CacheSync(HUB, pushes=False) as sync:
        use("aa")
        sync.push_soon()
    assert {name for name in files(tmp_path).keys() - before if not name.startswith("hf/")} == {
        "first/hydra-jax/xla/new-cache"
    }
    assert [request.path for request in hub.requests if request.route != "revision"] == ["v1/xla/new-cache"]
    (warning,) = warnings_in(caplog)
    assert "is public" in warning


def test_links_in_a_shared_folder_are_not_followed(tmp_path, caplog):
    shared, outside = tmp_path / "shared" / "v1", tmp_path / "outside"
    (shared / "xla").mkdir(parents=True)
    outside.mkdir()
    (outside / "aa.npz").write_text("private")
    (shared / "xla" / "a-cache").symlink_to(outside / "aa.npz")
    (shared / "retinas").symlink_to(outside)
    with CacheSync(str(shared.parent)):
        assert not files(tmp_path / "first")
        use("bb")
    assert list(files(outside)) == ["aa.npz"] and "is a link" in caplog.text


def test_a_cut_download_leaves_no_file_and_spares_the_others(hub, tmp_path, caplog):
    (content := tmp_path / "content").write_text("fetched")
    hub.publish(REPO, {"v1/xla/a-cache": content, "v1/xla/b-cache": content})
    hub.fault = lambda request: "cut" if request.path.endswith("a-cache") else None
    with CacheSync(HUB):
        assert list(files(cache.folder("xla"))) == ["b-cache"]
    assert "the pull failed" in caplog.text


def test_two_jobs_make_one_repository_and_push_at_once(hub, caplog):
    together, conflicts = threading.Barrier(2, timeout=60), [412]

    def fault(request):
        if request.route == "create":
            together.wait()
        return conflicts.pop() if request.route == "commit" and conflicts else None

    hub.fault = fault
    with CacheSync(HUB) as one:
        use("aa")
        one.push_soon()  # It cannot end before the other's begins, so it does not block.
        with CacheSync(HUB):
            use("bb")
        cache.folder("retinas").joinpath("bb.npz").unlink()
    assert {name: path.read_text() for name, path in hub.newest(REPO).items()} == {
        "v1/retinas/aa.npz": "aa",
        "v1/retinas/bb.npz": "bb",
    }
    assert not conflicts and not warnings_in(caplog)


def test_what_is_made_after_the_first_push_is_sent_at_exit_even_after_a_signal(tmp_path):
    with pytest.raises(SystemExit), CacheSync(str(tmp_path / "shared")) as sync:
        use("aa")
        sync.push_soon()
        use("bb")
        raise SystemExit(143)
    assert sorted(files(tmp_path / "shared")) == ["v1/retinas/aa.npz", "v1/retinas/bb.npz"]


def test_a_stalled_upload_does_not_hold_up_the_exit_after_a_signal(hub, monkeypatch, caplog):
    stalled = threading.Event()
    hub.fault = lambda request: (stalled.set() or "stall") if request.route == "object" else None
    monkeypatch.setattr(cache_sync, "PATIENCE_AFTER_SIGNAL", 0.1)
    with pytest.raises(SystemExit), CacheSync(HUB) as sync:
        use("aa")
        sync.push_soon()
        assert stalled.wait(60)
        signalled = time.monotonic()
        raise SystemExit(143)
    assert time.monotonic() - signalled < cache_sync.PATIENCE / 2
    assert "the push was stopped" in caplog.text and not hub.received


def test_a_stalled_pull_does_not_hold_up_the_start(hub, monkeypatch, caplog):
    hub.latency = 600
    monkeypatch.setattr(cache_sync, "PATIENCE", 0.2)
    with CacheSync(HUB):
        assert "the pull was stopped" in caplog.text


@pytest.mark.parametrize("trouble", ["no token", "offline", "a file"])
def test_a_failure_only_warns(trouble, hub, monkeypatch, tmp_path, caplog):
    (tmp_path / "file").touch()
    monkeypatch.delenv("HF_TOKEN")
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", trouble == "offline")
    with CacheSync(str(tmp_path / "file") if trouble == "a file" else HUB):
        use("aa")
    advice = {"no token": "HF_TOKEN", "offline": "HF_HUB_OFFLINE", "a file": "Not a directory"}[trouble]
    assert "the push failed" in caplog.text and advice in caplog.text and not hub.commits


def test_a_hub_name_without_its_scheme_is_shown_to_be_a_folder():
    assert CacheSync("owner/name").destination == f"the folder {Path.cwd() / 'owner/name'}"
    assert CacheSync("hf://owner/name").destination == "hf://owner/name"


def test_with_no_remote_nothing_happens(monkeypatch):
    monkeypatch.delattr(cache_sync, "_Transfer")
    with CacheSync(None) as sync:
        use("aa")
        sync.push_soon()
    assert jax.config.jax_compilation_cache_dir is None


@pytest.mark.parametrize(
    "remote", ["", "hf://name", "hf://datasets/name", "hf://a/b/c", "hf://../b", "hf:/a/b", "s3://a"]
)
def test_a_wrong_remote_is_refused(remote):
    with pytest.raises(HydraError, match="hf://OWNER/NAME or a folder"):
        CacheSync(remote)
