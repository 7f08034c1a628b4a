import jax
import pytest
from micro_run import micro_config, write_corpus

import hydra_jax


def pytest_collection_modifyitems(items):
    needing = [item for item in items if item.get_closest_marker("gpu")]
    if needing and jax.default_backend() != "gpu":
        for item in needing:
            item.add_marker(pytest.mark.skip(reason="needs an NVIDIA GPU"))


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    """Tests share one compile cache, and leave the user's alone."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))
        patch.setenv("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # So that subprocesses fit beside this one on a GPU.
        yield


@pytest.fixture(scope="session")
def micro_corpus(tmp_path_factory):
    return write_corpus(tmp_path_factory.mktemp("corpus"))


@pytest.fixture(scope="session")
def finished_run(micro_corpus, tmp_path_factory):
    """The config and the summary of a whole run. Copy its folder before changing it."""
    config = micro_config(micro_corpus, tmp_path_factory.mktemp("finished") / "run")
    return config, hydra_jax.train(config)
