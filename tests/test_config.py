"""Settings given from Python, which no parser has checked."""

import dataclasses
import json
from pathlib import Path

import numpy as np
import pytest

import hydra_jax
from hydra_jax import HtmConfig, HydraError, ModelConfig, OptimizerConfig, preset
from hydra_jax.htm_config import PoolerConfig, RetinaConfig


def test_paths_and_numbers_become_what_json_can_store():
    given = preset("tiny", tokens=1e9, seed=np.int64(3), out=Path("run"), tokens_per_parameter=np.float32(2))
    plain = preset("tiny", tokens=1_000_000_000, seed=3, out="run", tokens_per_parameter=2.0)
    assert json.dumps(dataclasses.asdict(given)) == json.dumps(dataclasses.asdict(plain))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: OptimizerConfig(name="Muon"), "--optimizer.name must be one of muon, adamw, not 'Muon'"),
        (lambda: preset("tiny", remat="full"), "--remat must be one of none, mlp, block"),
        (lambda: preset("tiny", dtype="bf16"), "--dtype must be one of"),
        (lambda: preset("tiny", steps=2.5), "--steps must be of type int, not 2.5"),
        (lambda: preset("tiny", steps=True), "--steps must be of type int"),
        (lambda: preset("tiny", streams=None), "--streams must be of type int, not None"),
        (lambda: preset("tiny", no_htm="false"), "--no-htm must be of type bool"),
        (lambda: preset("tiny", model={"layers": 3}), "--model must be of type ModelConfig"),
        (lambda: preset("tiny", learning_rate=0.1), "no field 'learning_rate'"),
        (lambda: ModelConfig(width="64"), "--model.width must be of type int, not '64'"),
        (lambda: HtmConfig(cells=8.5), "--htm.cells must be of type int"),
        (lambda: PoolerConfig(boost=None), "--htm.pooler.boost must be of type float"),
        (lambda: RetinaConfig(side=float("inf")), "--htm.retina.side must be of type int"),
        (lambda: hydra_jax.train("tiny"), "must be a Config"),
        (lambda: hydra_jax.load("unread", backend="cuda"), "backend must be one of auto, "),
        (lambda: hydra_jax.load("unread", tokenizer="missing.json"), "Cannot read the tokenizer"),
    ],
)
def test_a_wrong_setting_is_named(call, message):
    with pytest.raises(HydraError, match=message):
        call()
