"""The `eval` command."""

import dataclasses
import sys

from hydra_jax import data
from hydra_jax.cli.parsing import ModelFlags, parse, print_fields


@dataclasses.dataclass(frozen=True, kw_only=True)
class _Eval(ModelFlags):
    """Scores a run's newest checkpoint on some text."""

    data: str
    """The text: `sample`, an hf:// path, or a local file, folder or glob. If it has val* files, only those count."""
    text_column: str = "text"
    """The parquet column or JSON key that holds the text."""
    batch: int = 8
    """Rows per batch. It does not change the result."""
    json: bool = False
    """Print one JSON object."""


def run(arguments: list[str]) -> None:
    flags = parse(_Eval, "eval", arguments)
    documents = data.read_documents(data.DataConfig(data=flags.data, text_column=flags.text_column))
    model = flags.load()
    print(f"Scoring the val* files of {flags.data}, or if it has none all of it, trained on or not.", file=sys.stderr)
    print_fields(dataclasses.asdict(model.evaluate(documents, flags.batch)), as_json=flags.json)
