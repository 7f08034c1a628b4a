"""Names, lists and sizes as messages give them: short, whatever the input."""

from collections.abc import Sequence

from hydra_jax.base.errors import printable


def short(value: object, limit: int = 300) -> str:
    """Printable text of about `limit` characters at most."""
    text = printable(str(value))
    return text if len(text) <= limit else f"{text[: limit // 2]}...{text[-(limit // 2) :]}"


def some(items: Sequence[str], count: int, separator: str = ", ") -> str:
    return separator.join(items[:count]) + (f" and {len(items) - count:,} more" if len(items) > count else "")


def first_few(paths: Sequence[str]) -> str:
    if len(paths) <= 3:
        return ", ".join(map(short, paths))
    return f"{short(paths[0])} ... {short(paths[-1])}, {len(paths):,} files"
