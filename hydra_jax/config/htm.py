"""The settings of the HTM branch. The defaults are those of the `base` preset."""

import dataclasses
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, Self

from hydra_jax.config.checks import check, check_types

if TYPE_CHECKING:
    from pallas_kernels.temporal_memory import Rule


@dataclasses.dataclass(frozen=True, kw_only=True)
class RetinaConfig:
    """How tokens get their fingerprints."""

    side: int = 128
    """A fingerprint is a square of this many cells a side."""
    density: float = 0.02
    """Fraction of the cells that are on."""
    sample_bytes: int = 200_000_000
    """Most training text to learn from. With 0, the fingerprints are random."""
    snippet: int = 64
    """Tokens per snippet. Tokens are related if they occur in similar snippets."""
    dimensions: int = 256
    """Size of the vector that represents a snippet."""
    updates: int = 256
    """Updates of the self-organising map that lays snippets out on the square."""
    batch: int = 4096
    """Snippets per update."""
    seed: int = 0
    """Seeds the retina alone, so that runs with different seeds can share one."""

    def __post_init__(self) -> None:
        check_types(self, "htm.retina.")
        _check(self, "retina.", side=(2, 256), sample_bytes=(0, 2**31 - 1), snippet=(2, 4096), dimensions=(1, 4096))
        _check(self, "retina.", density=(1 / self.cells, 1), updates=(1, 10**6), batch=(1, 2**16), seed=(0, 2**31 - 1))

    @property
    def cells(self) -> int:
        """Cells in a fingerprint."""
        return self.side**2

    @property
    def bits(self) -> int:
        """Cells that are on."""
        return max(1, int(self.cells * self.density))


@dataclasses.dataclass(frozen=True, kw_only=True)
class PoolerConfig:
    """The spatial pooler's columns and learning rule."""

    groups: int = 32
    """Groups of columns. Columns compete only within their group."""
    columns: int = 64
    """Columns per group."""
    winners: int = 1
    """Active columns per group. The temporal memory takes one."""
    increment: float = 0.05
    """Permanence that a synapse gains in an update if its input was on at all of its column's wins."""
    decrement: float = 0.001
    """Permanence that it loses if its input was on at none. Keep the ratio to the increment near the input density."""
    boost: float = 0.0
    """A column's overlap is scaled by exp(boost * (1 - duty / fair duty)). Boosting makes the codes unstable."""
    adaptation: float = 1.0
    """Overlap by which an update raises the threshold of a column that won twice its fair share."""

    def __post_init__(self) -> None:
        check_types(self, "htm.pooler.")
        _check(self, "pooler.", groups=(1, 4096), columns=(1, 2**16), winners=(1, self.columns))
        _check(self, "pooler.", increment=(0, 1), decrement=(0, 1), boost=(0, 2), adaptation=(0, 64))


@dataclasses.dataclass(frozen=True, kw_only=True)
class HtmConfig:
    """The memory branch: retina, spatial pooler and temporal memory."""

    cells: int = 32
    """Cells per column. A column remembers this many of its latest contexts."""
    voters: int = 2
    """Groups whose cells vote for the next token."""
    period: int = 64
    """Optimizer steps between updates of the spatial pooler, which is frozen meanwhile."""
    regions: int = 256
    """Most rows in one launch of the temporal memory, per device. It changes speed and memory, never the result."""

    pooler: PoolerConfig = dataclasses.field(default_factory=PoolerConfig)
    retina: RetinaConfig = dataclasses.field(default_factory=RetinaConfig)

    def __post_init__(self) -> None:
        check_types(self, "htm.")
        _check(self.pooler, "pooler.", groups=(1, 32), columns=(1, 64), winners=(1, 1))
        _check(self, "", cells=(2, 32), voters=(1, self.pooler.groups), period=(1, 2**31 - 1), regions=(1, 2**16))

    @property
    def rule(self) -> "Rule":
        """The temporal memory's rule: its region is emptied at each document's start."""
        from pallas_kernels.temporal_memory import Rule

        return Rule.for_groups(self.pooler.groups, forget=True)

    def steps_ahead(self, rows: int) -> int:
        """How many training steps share one launch, at `rows` rows per device and step."""
        return min(self.period, max(1, self.regions // rows))

    @classmethod
    def tiny(cls) -> Self:
        """The settings for two CPU cores and rows of a few hundred tokens."""
        return cls(
            cells=16,
            period=128,
            regions=8,
            pooler=PoolerConfig(groups=8),
            retina=RetinaConfig(sample_bytes=5_000_000, dimensions=128, updates=24, batch=1024),
        )

    @classmethod
    def from_dict(cls, fields: Mapping[str, Any]) -> Self:
        """The inverse of `dataclasses.asdict`."""
        return cls(**{**fields, "pooler": PoolerConfig(**fields["pooler"]), "retina": RetinaConfig(**fields["retina"])})


def _check(config: object, prefix: str, **ranges: tuple[float, float]) -> None:
    for name, (least, most) in ranges.items():
        expected = str(least) if least == most else f"between {least} and {most}"
        check(config, f"htm.{prefix}", name, least <= getattr(config, name) <= most, expected)
