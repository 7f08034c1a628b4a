"""A run's summary, computed from its metrics.jsonl."""

import dataclasses
import io
import math
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.json
from numpy.typing import NDArray

from hydra_jax.base.errors import HydraError
from hydra_jax.reporting.closing import describe
from hydra_jax.storage.metrics_file import BLOCK_BYTES

_MEANS = ("tokens_per_s", "mfu", "data_wait")
_LASTS = ("tokens", "loss", "val_bpb", "seconds_to_first_step")
_SCHEMA = pa.schema((key, pa.float64()) for key in ("step", "val_loss", "peak_memory_gib", *_MEANS, *_LASTS))

type Columns = dict[str, NDArray[np.float64]]


def _columns(path: Path) -> Iterator[Columns]:
    """What the summary and the plot need, a block of lines at a time. A value that is absent or null is NaN."""
    with path.open("rb") as file:
        while texts := file.readlines(BLOCK_BYTES):
            yield from _parse([text for text in texts if text.startswith(b"{")])


def _parse(texts: list[bytes]) -> Iterator[Columns]:
    """Parses with Arrow, for speed. It refuses a whole block for one garbled line, so bisection isolates that line."""
    options = pyarrow.json.ParseOptions(explicit_schema=_SCHEMA, unexpected_field_behavior="ignore")
    try:
        table = pyarrow.json.read_json(
            io.BytesIO(b"".join(texts)), pyarrow.json.ReadOptions(use_threads=False), options
        )
    except pa.ArrowInvalid:
        if half := len(texts) // 2:
            yield from _parse(texts[:half])
            yield from _parse(texts[half:])
    else:
        yield {key: table[key].to_numpy() for key in _SCHEMA.names}


@dataclasses.dataclass(frozen=True, kw_only=True)
class Summary:
    """How a run ended, as stored in summary.json. docs/training.md defines the figures."""

    out: str
    device: str
    backend: str
    parameters: int
    table_parameters: int = 0
    steps: int
    skipped: int
    best_step: int | None
    tokens: int
    loss: float
    val_bpb: float
    tokens_per_s: float
    mfu: float
    data_wait: float
    peak_memory_gib: float
    seconds_to_first_step: float
    sources: dict[str, dict[str, float]]
    sample: str
    sample_prompt: str | None = None
    """The message that `sample` replies to, after fine-tuning on conversations."""

    def __str__(self) -> str:
        return describe(self)


def figures(path: Path, on_block: Callable[[Columns], object] = lambda _: None) -> dict[str, Any]:
    """The summary's measured fields. Lines are weighted by duration, since a median would hide rare, long steps.

    `on_block` lets the plot share this one reading of the file.
    """
    last, peak, tokens = dict.fromkeys(_LASTS, math.nan), 0.0, 0.0
    every, warm = np.zeros((2, 1 + len(_MEANS)))  # Total seconds, then each mean's time-weighted sum.
    for block in _columns(path):
        on_block(block)
        last |= {key: float(finite[-1]) for key in _LASTS if (finite := block[key][np.isfinite(block[key])]).size}
        timed = {key: values[block["tokens_per_s"] > 0] for key, values in block.items()}
        seconds = np.diff(timed["tokens"], prepend=tokens) / timed["tokens_per_s"]
        weighted = seconds * np.stack([np.ones_like(seconds), *(timed[key] for key in _MEANS)])
        every += weighted.sum(1)
        # The first line of each start includes loading the kernels, which is no part of the speed.
        warm += weighted[:, np.isnan(timed["seconds_to_first_step"])].sum(1)
        peak, tokens = timed["peak_memory_gib"].max(initial=peak), timed["tokens"].max(initial=tokens)
    if not tokens:
        raise HydraError(f"{path} is lost, so there is no summary. The weights still load.")
    speed = warm if warm[0] else every
    means = dict(zip(_MEANS, map(float, [*speed[1:3] / speed[0], every[3] / every[0]]), strict=True))
    return {**last, **means, "tokens": int(tokens), "peak_memory_gib": float(peak)}
