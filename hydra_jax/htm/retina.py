"""The retina: a sparse fingerprint for each token, in which related tokens share cells."""

import dataclasses
import functools
import hashlib
from pathlib import Path
from typing import Self

import numpy as np
import rich.progress
from jaxtyping import Bool, UInt16
from numpy.typing import ArrayLike

from hydra_jax.base import cache, checksums
from hydra_jax.base.console import stderr_console
from hydra_jax.base.errors import HydraError
from hydra_jax.config.htm import RetinaConfig
from hydra_jax.data import Corpus, Tokenizer
from hydra_jax.htm import storage
from hydra_jax.htm.folding import fold


@dataclasses.dataclass(frozen=True, eq=False)
class Retina:
    """Every token's fingerprint. Get one from `retina_for`, `Retina.build` or `Retina.load`."""

    fingerprints: UInt16[np.ndarray, "vocab bits"]
    """The cells that are on, numbered row by row."""
    config: RetinaConfig
    origin: dict[str, str] = dataclasses.field(default_factory=dict)
    """Digests of the tokenizer and the data, if `retina_for` built it."""

    @classmethod
    def build(
        cls, tokens: ArrayLike, *, vocab_size: int, bos: int, config: RetinaConfig, progress: bool = False
    ) -> Self:
        """Learns from a flat array of token ids, in which `bos` separates documents."""
        stream = np.asarray(tokens)
        if stream.ndim != 1 or (stream.size and stream.dtype.kind not in "iu"):
            raise HydraError(f"a retina learns from a flat array of token ids, not {stream.dtype}{list(stream.shape)}")
        if stream.size and not 0 <= stream.min() <= stream.max() < vocab_size:
            raise HydraError(f"token ids run from {stream.min()} to {stream.max()}, outside 0 to {vocab_size - 1}")
        track = functools.partial(rich.progress.track, console=stderr_console(quiet=not progress), disable=not progress)
        return cls(fold(stream.astype(np.int32, copy=False), vocab_size, bos, config, track), config)

    @property
    def digest(self) -> str:
        """Identifies the fingerprints."""
        return hashlib.sha256(self.fingerprints.tobytes()).hexdigest()[:32]

    def picture(self, token: int) -> Bool[np.ndarray, "side side"]:
        """A token's fingerprint as an image, for `matplotlib.pyplot.imshow`."""
        if not 0 <= token < len(self.fingerprints):
            raise HydraError(f"token {token} is outside the vocabulary of {len(self.fingerprints)}")
        image = np.zeros(self.config.cells, bool)
        image[self.fingerprints[token]] = True
        return image.reshape(self.config.side, self.config.side)

    def overlap(self, token: int, other: int) -> int:
        """How many cells two tokens share."""
        return int((self.picture(token) & self.picture(other)).sum())

    def nearest(self, token: int, count: int = 10) -> list[tuple[int, int]]:
        """The other tokens that share the most cells with this one, as (token, overlap), closest first."""
        overlaps = self.picture(token).ravel()[self.fingerprints].sum(1)
        order = np.argsort(-overlaps, kind="stable")
        return [(int(other), int(overlaps[other])) for other in order[order != token][:count]]

    def save(self, path: storage.PathLike) -> None:
        settings = {"config": dataclasses.asdict(self.config), "origin": self.origin}
        storage.write(path, "retina", settings, {"fingerprints": self.fingerprints})

    @classmethod
    def load(cls, path: storage.PathLike, *, tokenizer: Tokenizer | None = None) -> Self:
        """Reads what `save` wrote. Given a tokenizer, it refuses a retina that was built for another."""
        settings, arrays = storage.read(path, "retina")
        retina = cls(arrays["fingerprints"], RetinaConfig(**settings["config"]), settings["origin"])
        if tokenizer is not None and retina.origin.get("tokenizer") != tokenizer.digest:
            raise HydraError(f"the retina {path} was built for another tokenizer: use the one from the same run")
        return retina


def retina_for(
    corpus: Corpus,
    tokenizer: Tokenizer,
    config: RetinaConfig,
    path: storage.PathLike | None = None,
    *,
    vocab_size: int | None = None,
    progress: bool = True,
) -> Retina:
    """The retina of this data, tokenizer and config: from `path`, else from the user's cache, else newly built.

    Args:
        path: Where a run keeps its retina. It is written if missing, and refused if it holds any other retina.
        vocab_size: The model's vocabulary, if that is larger than the tokenizer's.
    """
    vocab_size = max(vocab_size or 0, tokenizer.vocab_size)
    # The identity's format is left out of its digest, so that a newer one of the same files finds the same retina.
    origin = {"tokenizer": tokenizer.digest, "data": checksums.of_json(corpus.identity | {"format": 1})[:32]}

    def load(source: storage.PathLike) -> Retina:
        retina = Retina.load(source, tokenizer=tokenizer)
        if retina.origin != origin or retina.config != config or len(retina.fingerprints) != vocab_size:
            what = "data" if retina.origin != origin else "settings"
            raise HydraError(f"the retina {source} was built from other {what}: use the same {what}, or a new --out")
        return retina

    def build() -> Retina:
        tokens = tokenizer.encode_documents(corpus.sample(config.sample_bytes) if config.sample_bytes else [])
        built = Retina.build(tokens, vocab_size=vocab_size, bos=tokenizer.bos_id, config=config, progress=progress)
        return dataclasses.replace(built, origin=origin)

    if path is not None and Path(path).exists():
        return load(path)

    key = checksums.of_json([storage.FORMAT, origin, vocab_size, dataclasses.asdict(config)])[:32]
    retina = cache.load_or_build("retina", cache.folder("retinas") / f"{key}.npz", load, build)
    if path is not None:
        retina.save(path)
    return retina
