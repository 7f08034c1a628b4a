import pytest
from huggingface_hub import constants, get_session

from benchmarks.hub_stand_in import StandIn
from hydra_jax.data import hub as hub_module
from hydra_jax.data import readers, source


@pytest.fixture
def small_blocks(monkeypatch):
    """Shrinks blocks and chunks, so that a few kilobytes cross every kind of boundary."""
    monkeypatch.setattr(readers, "BLOCK_BYTES", 1500)
    monkeypatch.setattr(source, "CHUNK_CHARS", 400)


@pytest.fixture(autouse=True)
def never_the_real_hub(monkeypatch):
    def loopback_only(request):
        assert request.url.host == "127.0.0.1", f"a test was about to ask {request.url.host}"

    hooks = get_session().event_hooks
    monkeypatch.setitem(hooks, "request", [loopback_only, *hooks["request"]])


@pytest.fixture
def hub(monkeypatch, tmp_path, never_the_real_hub):
    with StandIn() as stand_in:
        monkeypatch.setattr(constants, "ENDPOINT", stand_in.endpoint)
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_TOKEN_PATH", str(tmp_path / "no token"))
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", False)
        monkeypatch.setattr(hub_module, "FIRST_WAIT", 0.01)
        monkeypatch.delenv("HF_TOKEN", raising=False)
        monkeypatch.delenv("HUGGING_FACE_HUB_TOKEN", raising=False)
        yield stand_in
