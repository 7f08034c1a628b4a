"""The `generate` command."""

import dataclasses

from hydra_jax.cli.parsing import ModelFlags, parse


@dataclasses.dataclass(frozen=True, kw_only=True)
class _Generate(ModelFlags):
    """Continues a prompt with a run's newest checkpoint, and prints the continuation."""

    prompt: str = ""
    """The start of the document."""
    max_tokens: int = 128
    """Most tokens to add."""
    temperature: float = 0.8
    """0 takes the likeliest token, and 1 samples the model's own distribution."""
    seed: int = 0
    """Seeds the sampling."""


def run(arguments: list[str]) -> None:
    flags = parse(_Generate, "generate", arguments)
    print(flags.load().generate([flags.prompt], flags.max_tokens, flags.temperature, seed=flags.seed)[0])
