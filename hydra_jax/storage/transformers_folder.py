"""The folder that `AutoModelForCausalLM` and `AutoTokenizer` open. `model_folder.read` opens it too."""

import json
import logging
import shutil
from pathlib import Path
from typing import Any

import numpy as np

from hydra_jax.config import Precision
from hydra_jax.data import Tokenizer
from hydra_jax.data.chat import reply_ends
from hydra_jax.data.chat_template import chat_template, with_template_support
from hydra_jax.data.library_format import END_OF_TEXT, with_special
from hydra_jax.data.pretrained import BOS
from hydra_jax.htm.long_term import capacity_of
from hydra_jax.htm.spelling import first_spelt_alike
from hydra_jax.storage import export_folder, model_folder, tensors
from hydra_jax.storage import transformers_layout as layout
from hydra_jax.storage.export_folder import NO_NOTES, Notes
from hydra_jax.storage.model_folder import StoredModel

log = logging.getLogger(__name__)

_CODE = Path(__file__).with_name("pytorch")


def write(
    stored: StoredModel, path: Path, matrices: Precision, *, overwrite: bool = False, notes: Notes = NO_NOTES
) -> None:
    tokenizer, vocab = stored.tokenizer, stored.model.vocab_size
    state_dict = layout.to_state_dict(model_folder.named_tensors(stored, matrices))
    ids = _special_ids(tokenizer)
    config = layout.to_config(model_folder.settings_of(stored, matrices)) | ids | {"taught": None}
    if "long_readout" in stored.weights:
        alike = np.arange(vocab) if tokenizer is None else first_spelt_alike(tokenizer, vocab)
        state_dict[layout.SPELT_ALIKE] = alike.astype(np.int64)
    if stored.taught is not None and stored.taught.cells.any():  # One token teaches nothing.
        cells, tokens = stored.taught
        state_dict |= (taught := layout.taught_tensors(cells))
        config["taught"] = {"tokens": tokens, "capacity": capacity_of(cells), "buckets": len(taught[layout.BUCKETS])}
    padding = [] if tokenizer is None else list(range(tokenizer.vocab_size, vocab))

    with export_folder.writing(path, overwrite, notes) as folder:
        for file in _CODE.glob("[!_]*.py"):
            shutil.copyfile(file, folder / file.name)
        _write_json(folder / layout.CONFIG, config)
        _write_json(folder / "generation_config.json", ids | {"suppress_tokens": padding or None})
        tensors.save(folder / model_folder.WEIGHTS, state_dict, {"format": "pt"})
        if tokenizer is None:
            log.warning("This model has no tokenizer, so the export takes only ids. Attach one with --tokenizer.")
        else:
            _write_tokenizer(tokenizer, folder)


def _special_ids(tokenizer: Tokenizer | None) -> dict[str, Any]:
    """The first end token is the tokenizer's. Generation stops at any of them."""
    if tokenizer is None:
        return dict.fromkeys(("bos_token_id", "eos_token_id", "pad_token_id"))
    turn = [] if tokenizer.markup is None else [tokenizer.special_ids[tokenizer.markup.end], *reply_ends(tokenizer)]
    ends = list(dict.fromkeys([*turn, tokenizer.eos_id, tokenizer.bos_id]))
    return {
        "bos_token_id": tokenizer.bos_id,
        "eos_token_id": ends if len(ends) > 1 else ends[0],
        "pad_token_id": tokenizer.eos_id,
    }


def _write_tokenizer(tokenizer: Tokenizer, folder: Path) -> None:
    """Ours, and the library's, which here puts BOS before each text."""
    spellings = {tokenizer.bos_id: BOS} | {i: token for token, i in tokenizer.special_ids.items()}
    bos, end, path = spellings[tokenizer.bos_id], spellings[tokenizer.eos_id], folder / model_folder.LIBRARY_TOKENIZER
    tokenizer.save(folder / model_folder.TOKENIZER)
    tokenizer.save_for_library(path)
    definition = with_special(json.loads(path.read_bytes()), {bos: tokenizer.bos_id})
    start = {"SpecialToken": {"id": bos, "type_id": 0}}
    first, second = ({"Sequence": {"id": name, "type_id": 0}} for name in "AB")
    definition["post_processor"] = {
        "type": "TemplateProcessing",
        "single": [start, first],
        "pair": [start, first, second],
        "special_tokens": {bos: {"id": bos, "ids": [tokenizer.bos_id], "tokens": [bos]}},
    }
    if tokenizer.markup is not None:
        definition = with_template_support(definition, tokenizer)
        (folder / "chat_template.jinja").write_bytes(chat_template(tokenizer).encode())
    path.write_bytes(json.dumps(definition, ensure_ascii=False).encode())
    config = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "bos_token": bos,
        "eos_token": end if tokenizer.markup is None else tokenizer.markup.end,
        "pad_token": end,
        "padding_side": "left",
        "clean_up_tokenization_spaces": False,
        "model_input_names": ["input_ids", "attention_mask"],
    }
    _write_json(folder / "tokenizer_config.json", config | ({} if tokenizer.markup is None else {END_OF_TEXT: end}))


def _write_json(path: Path, value: object) -> None:
    path.write_text(json.dumps(value, indent=2) + "\n")
