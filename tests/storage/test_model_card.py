import dataclasses
import json
import shutil

import pytest
import yaml
from format_cases import EXPORTS, FIXTURES, change_json
from markdown_it import MarkdownIt

import hydra_jax
from benchmarks.hub_stand_in import NEMOTRON
from hydra_jax import HydraError
from hydra_jax.data.token_folder import Index
from hydra_jax.storage import model_card, model_folder, provenance

RUN = FIXTURES / "run_format_4" / "run"
STEP = max(int(path.name) for path in (RUN / "checkpoints").iterdir())
COMMIT = "c0ffee" * 6 + "0123"


@pytest.fixture(scope="module")
def stored():
    return model_folder.read(EXPORTS / "import")


@pytest.fixture
def run_with(tmp_path):
    """Copies what a card is made from, with other settings and another name for the run's one source."""

    def make(folder, source="data", revisions=None, **settings):
        step = tmp_path / folder / "checkpoints" / str(STEP)
        for item in ("record", "position"):
            shutil.copytree(RUN / "checkpoints" / str(STEP) / item, step / item)
        record, position = (json.loads((step / item / "data.json").read_text()) for item in ("record", "position"))
        changes = {"config": record["config"] | settings, "data": record["data"] | {"revisions": revisions or {}}}
        change_json(step / "record" / "data.json", **changes)
        streams = {stream: {source: lanes["data"]} for stream, lanes in position["streams"].items()}
        change_json(step / "position" / "data.json", streams=streams)
        return tmp_path / folder

    return make


def card_of(stored, run):
    return model_card.card(stored, provenance.of(run), "safetensors", "bfloat16", "me/model")


def test_a_card_has_the_runs_figures_and_survives_another_export(tmp_path):
    card = (hydra_jax.export(RUN, tmp_path / "a") / "README.md").read_text()
    summary = json.loads((RUN / "summary.json").read_text())
    for fact in (f"on {summary['tokens']:,} tokens", f"| {summary['val_bpb']:.4f} |", f"{summary['parameters']:,} par"):
        assert fact in card
    rate = json.loads((RUN / "config.json").read_text())["config"]["optimizer"]["learning_rate"]
    assert f"| `optimizer.learning_rate` | `{rate}` |" in card
    (tmp_path / "a" / "README.md").write_text("edited")
    assert (hydra_jax.export(tmp_path / "a", tmp_path / "b") / "README.md").read_text() == card

    backbone = hydra_jax.export(tmp_path / "a", tmp_path / "b", no_htm=True, overwrite=True)
    again = (hydra_jax.export(backbone, tmp_path / "c") / "README.md").read_text()
    assert "was not scored" in again
    assert f"{summary['val_bpb']:.4f}" not in again


def test_scores_are_never_those_of_a_later_step(stored, run_with):
    run = run_with("run")
    assert "had not been validated" in card_of(stored, run)
    lines = [{"step": 3, "val_bpb": 2.5}, {"step": STEP - 1, "val_bpb": 1.5}, {"step": STEP + 1, "val_bpb": 0.5}]
    (run / "metrics.jsonl").write_text("\n".join([*map(json.dumps, lines), '{"step": 4, "val_bpb": 1']))
    assert f"at step {STEP - 1}:\n\n| Measure | Value |\n| --- | --- |\n| Bits per byte | 1.5000 |" in card_of(
        stored, run
    )


def test_the_data_and_licences_of_each_earlier_run_are_listed(stored, run_with, hub, caplog):
    commit = hub.publish("them/chats", {})
    hub.cards["them/chats"] = {"license": ["mit", "odc-by"]}
    first = run_with("first", data="sample")
    second = run_with("second", "Multiple-Choice", {f"{NEMOTRON}@main": COMMIT}, data="nemotron", init_from=str(first))
    third = run_with("third", "data", {"them/chats@main": commit}, data="hf://them/chats/en", init_from=str(second))
    card = card_of(stored, third)
    places = [card.index(terms) for terms in ("| mit, odc-by |", "CC BY 4.0", "DeepSeek License", "Public domain")]
    assert places == sorted(places)
    assert yaml.safe_load(card.split("---")[1])["datasets"] == [NEMOTRON, "them/chats"]
    assert "no record" not in card
    assert not caplog.text

    shutil.rmtree(first)
    hub.fault = lambda request: 503
    card = card_of(stored, third)
    assert "no record here of the training before that" in card
    assert "| Not recorded |" in card
    assert "lacks the licence of them/chats" in caplog.text


def test_stored_tokens_keep_their_licence_and_an_own_dataset_claims_none(stored, run_with, tmp_path):
    origin = f"hf://datasets/{NEMOTRON}/Nemotron-Pretraining-Economics"
    Index({"revisions": {f"{NEMOTRON}@main": COMMIT}}, "digest", origin=origin).save(tmp_path / "tokens")
    assert "CC BY 4.0" in card_of(stored, run_with("a", data=str(tmp_path / "tokens")))
    card = card_of(stored, run_with("b", data="sample", own={"dataset": "mine(path='/secret')"}))
    assert "given from Python` | 3,072 | Not recorded |" in card
    assert "secret" not in card


def test_an_own_optimizer_takes_the_place_of_the_unused_settings(stored, run_with):
    assert "optimizer.learning_rate" in card_of(stored, run_with("a"))
    card = card_of(stored, run_with("b", own={"optimizer": "an Optax optimizer"}))
    assert "an Optax optimizer" in card and "optimizer.learning_rate" not in card


def test_no_folder_host_or_account_is_published(stored, run_with):
    private = dict.fromkeys(("out", "val_data", "tokenizer", "init_from"), "/home/secret/x")
    private |= {
        "wandb": "secret/project",
        "coordinator": "secret:1",
        "hosts": 2,
        "host_index": 0,
        "sync_cache": "secret/cache",
    }
    run = run_with("secret", data="/home/secret/books.jsonl", mirror="s3://secret/run", **private)
    assert "`books.jsonl`" in card_of(stored, run)
    assert "secret" not in card_of(stored, run) + provenance.of(run).to_json()


@pytest.mark.parametrize(
    "name", ["a|b", "`x` ``y``", "<img src=x>", "[a](b) *c*", "a\n\n# b", "\x1b[2J\u202e", "a\\|b\\"]
)
def test_a_users_text_stays_text(stored, run_with, name):
    (stage,) = provenance.of(run_with("run")).stages
    stage = dataclasses.replace(stage, sources=[provenance.Source(name, 1, name)])
    card = model_card.card(stored, provenance.Provenance([stage]), "nf12", "bfloat16", None)
    cells = [token.children for token in MarkdownIt().enable("table").parse(card) if token.type == "inline"]
    at = [cell[0].content for cell in cells].index("Licence")
    shown = " ".join(name.replace("\x1b", r"\x1b").replace("\u202e", r"\u202e").split())
    found = [[(part.type, part.content) for part in cell] for cell in cells[at + 1 : at + 4]]
    assert found == [[("code_inline", shown)], [("text", "1")], [("text", shown)]]


def test_format_1_of_the_provenance_opens_and_a_newer_one_does_not(tmp_path):
    path = shutil.copy(FIXTURES / "training_format_1.json", tmp_path / "training.json")
    (stage,) = provenance.Provenance.load(path).stages
    assert (stage.step, stage.sources[0].tokens) == (24, 3072)
    change_json(path, format=provenance.FORMAT + 1)
    with pytest.raises(HydraError, match="Upgrade hydra-jax"):
        provenance.Provenance.load(path)


def test_overwriting_spares_a_readme_that_no_export_wrote(tmp_path):
    export = shutil.copytree(EXPORTS / "import", tmp_path / "export")
    (export / "README.md").write_text("mine")
    with pytest.raises(HydraError, match=r"holds README\.md"):
        hydra_jax.export(EXPORTS / "nf12", export, overwrite=True)
