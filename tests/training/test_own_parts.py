"""A user's own mixer, optimizer, loss term and dataset: on a mesh, on a resume, and when they are wrong."""

import contextlib
import dataclasses
import functools
import itertools
import os
import shutil
import subprocess
import sys
from pathlib import Path

import grain
import jax
import jax.numpy as jnp
import numpy as np
import optax
import own_parts
import pytest
from flax import nnx
from micro_run import MICRO_MODEL, read_metrics, saved_steps
from own_parts import MinGRU, config_for, parts

import hydra_jax
from hydra_jax import HydraError, data
from hydra_jax.cli import main
from hydra_jax.config import own
from hydra_jax.model import Mamba3, own_mixer
from hydra_jax.model.size import flops_per_token
from hydra_jax.runtime.fingerprints import fingerprint
from hydra_jax.storage.run_folder import check_resumable, read_record
from hydra_jax.training import own_step
from hydra_jax.training.job import open_job
from hydra_jax.training.optimizer import make_optimizer
from hydra_jax.training.own_dataset import OwnDataset
from hydra_jax.training.step import TrainState


@pytest.fixture(scope="module")
def alone(micro_corpus, tmp_path_factory):
    """A run with every part, on one device and in one pass."""
    config = config_for(micro_corpus, tmp_path_factory.mktemp("own") / "run")
    return config, own_parts.train_until_stop(config)


def shape_with(mixer):
    return own.given(hydra_jax.preset("tiny", model=MICRO_MODEL), mixer=mixer).model


@pytest.mark.slow
def test_a_mesh_trains_as_one_device_does_and_resumes_exactly(alone, micro_corpus, tmp_path):
    environment = os.environ | {"JAX_PLATFORMS": "cpu", "JAX_DISABLE_MOST_OPTIMIZATIONS": "1"}
    subprocess.run([sys.executable, own_parts.__file__, micro_corpus, tmp_path], env=environment, check=True)
    one, whole, resumed = (
        [[line[key] for key in ("step", "loss", "extra_loss", "grad_norm")] for line in read_metrics(folder)]
        for folder in (alone[0].out, tmp_path / "whole", tmp_path / "resumed")
    )
    assert whole == resumed
    assert len(whole) == own_parts.STOP
    np.testing.assert_allclose(whole, one, rtol=1e-4 if jax.default_backend() == "cpu" else 1e-2)


def test_leaving_the_block_saves_and_ends_the_trainer(alone):
    config, run = alone
    assert saved_steps(config) == [2, 4]
    assert "learning_rate" not in read_metrics(config.out)[0]
    with pytest.raises(HydraError, match="block has ended"):
        run.step()


def renamed(name, function):
    function.__name__ = name
    return function


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"mixer": None}, "has your own mixer, MinGRU, .* as mixer="),
        ({"optimizer": None}, "as optimizer="),
        ({"extra_loss": None}, "as extra_loss="),
        ({"dataset": None}, "as dataset="),
        ({"mixer": Mamba3}, "with the mixer MinGRU, not Mamba3"),
        ({"mixer": renamed("MinGRU", lambda width, rngs: Mamba3(width, rngs=rngs))}, "another mixer"),
        ({"optimizer": own_parts.optimizer(rate=0.02)}, "another optimizer"),
        ({"extra_loss": own_parts.extra_loss(strength=0.2)}, "another extra_loss"),
        ({"dataset": own_parts.dataset(seed=1)}, "another first batch"),
    ],
)
def test_a_resume_without_a_part_or_with_another_is_refused(alone, changes, message):
    before = Path(alone[0].out, "config.json").read_bytes()
    with pytest.raises(HydraError, match=message):
        hydra_jax.train(alone[0], **parts(**changes))
    assert Path(alone[0].out, "config.json").read_bytes() == before


def test_a_new_budget_may_bring_a_new_schedule(alone, tmp_path):
    config = dataclasses.replace(alone[0], steps=9, out=shutil.copytree(alone[0].out, tmp_path / "run"))
    with open_job(own.given(config, **parts(optimizer=own_parts.optimizer(rate=0.02)))) as job:
        assert job.run.record.own["optimizer"] != read_record(Path(alone[0].out)).own["optimizer"]


def test_a_new_budget_may_change_the_numbers_in_an_optimizers_name():
    def config(steps, span):
        return own.given(hydra_jax.preset("tiny", steps=steps), optimizer=functools.partial(print, span=span))

    check_resumable(config(5, 5), config(9, 9), None)
    with pytest.raises(HydraError, match=r"print\(span=5\), not print\(span=9\)"):
        check_resumable(config(5, 5), config(5, 9), None)


def test_a_fingerprint_sees_dtypes_and_constants_under_a_jit():
    def program(table, dtype):
        return fingerprint((), jax.jit(lambda x: (x + np.float32(table)).astype(dtype)), np.ones(2, np.float32))

    same, again, *others = program([1, 2], int), program([1, 2], int), program([1, 3], int), program([1, 2], "int8")
    assert same == again and same not in others


def test_a_run_with_no_own_part_takes_none(finished_run):
    with pytest.raises(HydraError, match="no optimizer of your own"):
        hydra_jax.train(finished_run[0], optimizer=optax.sgd(0.1))
    with pytest.raises(HydraError, match="no mixer of your own"):
        hydra_jax.load(finished_run[0].out, mixer=MinGRU)


def test_a_stored_model_asks_for_its_mixer(alone, tmp_path, capsys):
    config, run = alone
    export = hydra_jax.export(config.out, tmp_path / "export", dtype="float32", mixer=MinGRU)
    for path in (config.out, export):
        kernel = hydra_jax.load(path, mixer=MinGRU).module.blocks[0].mixer.layer.read.kernel[...]
        np.testing.assert_array_equal(kernel, run.weights["blocks"][0]["mixer"]["layer"]["read"]["kernel"])
        with pytest.raises(HydraError, match="MinGRU, and code is never stored"):
            hydra_jax.load(path)
    with pytest.raises(HydraError, match="has other weights"):
        hydra_jax.load(config.out, mixer=renamed("MinGRU", lambda width, rngs: Mamba3(width, rngs=rngs)))
    for arguments in (["--out", config.out], ["--config", f"{config.out}/settings.toml"]):
        assert main(arguments) == 1
        assert "from Python, as mixer=" in capsys.readouterr().err


def test_loading_warns_of_a_mixer_whose_code_has_changed(alone, caplog):
    def doubled(self, x, starts, state):
        return MinGRU.__call__(self, 2 * x, starts, state)

    record = read_record(Path(alone[0].out))
    for mixer, warnings in ((MinGRU, 0), (type("MinGRU", (MinGRU,), {"__call__": doubled}), 1)):
        own_mixer.given_again(record.config.model, mixer, "run", record.own["mixer"])
        assert len(caplog.messages) == warnings


@pytest.mark.parametrize(("pattern", "expected"), [("M", "X"), ("MMA", "XXA"), ("MXA", "MXA")])
def test_the_mixer_takes_each_x_or_else_each_m(pattern, expected):
    config = hydra_jax.preset("tiny", model={"pattern": pattern, "layers": 3})
    model = own.given(config, mixer=functools.partial(Mamba3, backend="xla")).model
    assert (model.pattern, model.mixer) == (expected, "Mamba3(backend='xla')")


def test_a_mixers_matrices_count_as_flops():
    assert flops_per_token(shape_with(MinGRU)) == 6 * 16 * (3 * 16 + 3 * 16 + 288)


def with_dropout(width, rngs):
    layer = MinGRU(width, rngs=rngs)
    layer.dropout = nnx.Dropout(0.1, rngs=rngs)
    return layer


@pytest.mark.parametrize(
    ("mixer", "message"),
    [
        ("MinGRU", "a class or a function"),
        (nnx.Linear, "the Linear given does not"),
        (type("Plain", (MinGRU,), {"__call__": lambda self, x: x}), r"__call__\(x, starts, state\)"),
        (lambda width, rngs: nnx.Linear(width, width, rngs=rngs), "initial_state"),
        (with_dropout, r"with_dropout\.dropout\.rngs\.\w+ is not a float32 nnx\.Param"),
        (type("Bare", (MinGRU,), {"__call__": lambda self, x, starts, state: x}), r"must return \(y, state\)"),
        (type("Grows", (MinGRU,), {"__call__": lambda self, x, starts, state: (x, x)}), "must keep its shapes"),
    ],
)
def test_a_wrong_mixer_is_told_what_it_lacks(mixer, message):
    with pytest.raises(HydraError, match=message):
        own_mixer.fingerprint_of(shape_with(mixer))


@pytest.mark.parametrize(("loss", "expected"), [(1.0, [0.5, 0.0]), (np.nan, [1.0, 2.0])])
def test_an_optimizer_is_applied_as_it_is_unless_the_step_is_skipped(loss, expected):
    config, weights = own.given(hydra_jax.preset("tiny"), optimizer=optax.sgd(0.1, 0.9)), {"w": jnp.array([1.0, 2.0])}
    state = TrainState(weights, make_optimizer(config, None).init(weights))

    def gradients_of(state):
        return state._replace(weights={"w": jnp.array([5.0, 20.0])}), {"loss": loss, "grad_norm": 20.6}

    after, _ = jax.jit(own_step.with_optimizer(gradients_of, config, None, jax.eval_shape(lambda: state)))(state)
    np.testing.assert_allclose(after.weights["w"], expected, atol=1e-6)
    assert all(leaf.any() == (loss == 1) for leaf in jax.tree.leaves(after.optimizer))


@pytest.mark.parametrize("optimizer", ["adam", optax.adam])
def test_what_is_no_optimizer_is_refused(optimizer):
    with pytest.raises(HydraError, match="must be an Optax optimizer"):
        make_optimizer(own.given(hydra_jax.preset("tiny"), optimizer=optimizer), {})


def test_a_loss_term_is_weighted_like_the_loss():
    def total(values):
        batch = data.TokenBatch(None, None, np.array([[0.75, 0.25, 0]]))
        return own_step.with_extra_loss(lambda *_: values, None, batch, None, {"loss": 1.0})

    assert total(np.array([[4, 8, np.inf]])) == (6, {"loss": 1, "extra_loss": 5})
    assert total(np.float32(2))[0] == 3
    with pytest.raises(HydraError, match=r"\[rows, length\], or a scalar array, not \(3,\)"):
        total(np.ones(3))


@pytest.fixture
def own_dataset(alone, micro_corpus):
    corpus, tokenizer = data.open_corpus(alone[0]), data.Tokenizer.load(Path(alone[0].out, "tokenizer.json"))
    return lambda given, host=(0, 1): OwnDataset(own.given(alone[0], dataset=given), corpus, tokenizer, 5, host)


def test_hosts_share_a_batch_and_one_position_resumes_them_all(own_dataset):
    with contextlib.ExitStack() as stack:
        first, second, alone = (
            stack.enter_context(contextlib.closing(iter(own_dataset(own_parts.dataset(), host))))
            for host in ((0, 2), (1, 2), (0, 1))
        )
        np.testing.assert_array_equal(np.vstack([next(first).tokens, next(second).tokens]), own_parts.dataset()[0][0])
        alone.set_state(data.merge_positions([first.get_state(), second.get_state()]))
        np.testing.assert_array_equal(next(alone).tokens, own_parts.dataset()[1].tokens)


@pytest.mark.parametrize(
    ("elements", "message"),
    [
        ([], "ended after 0 batches"),
        (["text"], r"is a str.*token ids of \[8, 33\]"),
        ([np.zeros((8, 32), int)], r"is int64 \[8, 32\]"),
        ([np.zeros((8, 33))], "is float64"),
        ([np.full((8, 33), 2**32)], "only 0 to 287"),
        ([data.TokenBatch(np.zeros((8, 33), int), None, None)], r"starts and weights of \[8, 32\]"),
    ],
)
def test_a_wrong_batch_is_named(own_dataset, elements, message):
    with pytest.raises(HydraError, match=message):
        own_dataset(grain.MapDataset.source(elements)).first_batch()


def test_a_dataset_with_no_seed_is_warned_of_at_the_start(alone, tmp_path, caplog):
    counter = itertools.count()
    unseeded = grain.MapDataset.range(1).map(lambda _: np.full((8, 33), next(counter)))
    with open_job(own.given(dataclasses.replace(alone[0], out=tmp_path), dataset=unseeded)):
        assert "cannot be resumed" in caplog.text


def test_batches_of_another_tokenizer_are_refused(own_dataset, alone):
    corpus = data.open_corpus(alone[0])
    batches = data.dataset(corpus, data.make_tokenizer(corpus, 280), rows=8, length=32, steps=5)
    with pytest.raises(HydraError, match="another tokenizer"):
        own_dataset(batches).first_batch()
