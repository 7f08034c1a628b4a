"""Names, lists and sizes as messages give them: short, whatever the input."""

import re
from collections.abc import Sequence


def short(value: object, limit: int = 300) -> str:
    """At most about `limit` characters that UTF-8 can hold. A stray byte in a file's name is spelled like \\xe9."""
    text = str(value)
    if len(text) > limit:
        text = f"{text[: limit // 2]}...{text[-(limit // 2) :]}"
    return escaped(text)


def escaped(text: str) -> str:
    text = re.sub("[\udc80-\udcff]", lambda byte: f"\\x{ord(byte[0]) & 0xFF:x}", text)
    return text.encode(errors="backslashreplace").decode()


def some(items: Sequence[str], count: int, separator: str = ", ") -> str:
    return separator.join(items[:count]) + (f" and {len(items) - count:,} more" if len(items) > count else "")


def first_few(paths: Sequence[str]) -> str:
    if len(paths) <= 3:
        return ", ".join(map(short, paths))
    return f"{short(paths[0])} ... {short(paths[-1])}, {len(paths):,} files"


def in_units(size: int) -> str:
    for unit, scale in (("TB", 1e12), ("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
        if size >= scale:
            return f"{size / scale:,.1f} {unit}"
    return f"{size} byte{'s' * (size != 1)}"
