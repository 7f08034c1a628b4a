"""Nested changes, and settings as TOML."""

import copy
import dataclasses
import random
import re

import pytest

from hydra_jax import HydraError, ModelConfig, preset, read_config
from hydra_jax.cli.train_flags import Options
from hydra_jax.config import differences, files
from hydra_jax.config.changes import nearest, walk
from hydra_jax.config.checks import Default

TINY = preset("tiny")


@pytest.fixture
def read(tmp_path):
    def read(content, **changes):
        (tmp_path / "run.toml").write_bytes(content if isinstance(content, bytes) else content.encode())
        return read_config(tmp_path / "run.toml", **changes)

    return read


def test_a_changed_part_keeps_the_presets_other_values():
    config = preset("tiny", model={"layers": 4}, htm={"pooler": {"columns": 32}}, lr=0.01, **{"memory.tables": False})
    assert differences(TINY, config) == {
        "model.layers": (2, 4),
        "optimizer.learning_rate": (0.006, 0.01),
        "memory.tables": (True, False),
        "htm.pooler.columns": (64, 32),
    }


def test_a_whole_part_replaces_the_presets():
    assert preset("tiny", model=ModelConfig(layers=3)).model == ModelConfig(layers=3)
    assert preset("tiny", **{"model.width": 64}, model=ModelConfig(layers=3)).model == ModelConfig(layers=3, width=64)


def test_changes_that_are_only_valid_together_are_taken(read):
    assert preset("tiny", model={"head_size": 48, "width": 96}).model.heads == 4
    assert read("model.head_size = 48", model={"width": 96}).model.heads == 4


def test_only_a_rate_that_was_not_given_is_marked_as_the_presets(read):
    assert isinstance(read("optimizer.momentum = 0.9").optimizer.learning_rate, Default)
    assert not isinstance(read("lr = 0.006").optimizer.learning_rate, Default)


def test_a_copy_keeps_that_mark_and_a_dict_has_plain_numbers():
    assert isinstance(copy.deepcopy(TINY).optimizer.learning_rate, Default)
    fields = dataclasses.asdict(TINY)
    assert type(fields["tokens_per_parameter"]) is type(fields["optimizer"]["learning_rate"]) is float


def test_a_file_is_on_top_of_its_preset_and_changes_on_top_of_the_file(read):
    text = 'preset = "440m"\nsteps = 1e3\nmicro-batch = 4\ntasks = ["a", "b"]\n[model]\nlayers = 3\nwidth = 512\n'
    same = {"micro_batch": 4, "tasks": "a,b"}
    assert read(text) == preset("440m", steps=1000, model={"layers": 3, "width": 512}, **same)
    changed = read(text, preset="tiny", tokens=5, model={"layers": 1})
    assert changed == preset("tiny", tokens=5, model={"layers": 1, "width": 512}, **same)
    assert read(text, tokens_per_parameter=2).steps is None
    assert read("") == TINY
    assert read('mesh = "8xH200"') == preset("base", mesh="8xH200", data="nemotron")


def test_a_file_saved_on_windows_reads_the_same(read):
    assert read(b"\xef\xbb\xbfseed = 3\r\n\r\n[model]\r\nlayers = 1\r\n") == preset("tiny", seed=3, model={"layers": 1})


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("stpes = 1", "no setting 'stpes'. Did you mean 'steps'?"),
        ("Steps = 1", "Did you mean 'steps'?"),
        ("batch_size = 1", "Did you mean 'batch'?"),
        ("layers = 1", "Did you mean 'model.layers'?"),
        ("[modle]", "Did you mean 'model'?"),
        ("[model]\nseed = 1", "no setting 'model.seed'. Did you mean 'seed'? It does not go under [model]."),
        ("[optimizer]\nlr = 1", "Did you mean 'optimizer.learning_rate'?"),
        ("[optimizer]\nlearning-rat = 1", "Did you mean 'optimizer.learning_rate'?"),
        ("lr = 1\noptimizer.learning_rate = 2", "given twice"),
        ("steps = 1\ntokens = 2", "give only one"),
        ('steps = "many"', "--steps must be of type int"),
        ("[data]\npath = 'x'", "--data must be of type str"),
        ("preset = []", "no preset []"),
        ("data = texts", "not valid TOML: Invalid value (at line 1, column 8)"),
        ("seed = 1".encode("utf-16"), "not UTF-8"),
        pytest.param("a = " + "[" * 5000, "not valid TOML", id="deep"),
        pytest.param("#" * 2**21, "no config file", id="large"),
    ],
)
def test_a_mistake_is_named_with_its_file(read, content, message):
    with pytest.raises(HydraError, match=rf"run\.toml.*{re.escape(message)}"):
        read(content)


@pytest.mark.parametrize("above", ["", "[model]\n"])
def test_a_flag_of_the_command_is_called_that(read, above):
    for name in (*vars(Options()), "version", "Dry-Run"):
        with pytest.raises(
            HydraError, match=rf"'{name}' is a flag of the command.* --{name.lower().replace('_', '-')} "
        ):
            read(f"{above}{name} = true")


def test_a_name_with_a_letter_doubled_leads_to_its_setting():
    known, rng = [name for name, *_ in walk(TINY)], random.Random(0)
    for name in rng.sample(known, 30):
        at = rng.randrange(len(name))
        assert nearest(name[:at] + name[at] + name[at:], known) == name


def test_a_run_from_another_leaves_its_vocabulary_to_that_one(read):
    grown = preset("tiny", init_from="runs/base", model={"vocab_size": 4100, "layers": 1})
    assert read(files.to_toml(grown)) == preset("tiny", init_from="runs/base", model={"layers": 1})


def test_written_settings_read_back_the_same(read):
    rng = random.Random(0)
    for name in ("tiny", "base", "1.5b"):
        text = "".join(rng.sample("\"'\\\n\t\0\x7f#=é記😀 ", 13))
        config = preset(
            name, data=text, lr=rng.random() * 1e-7, outage_seconds=float("inf"), mesh="8xH200", tokens=1e12
        )
        assert read(files.to_toml(config)) == config
    renamed = dataclasses.replace(TINY, preset="base")
    assert read(files.to_toml(renamed)) == renamed
