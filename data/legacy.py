"""How a corpus whose identity has format 1 names its splits and tells its encodings.

Such a run resumes by these rules, so that it keeps its files and its batches. They must never change.
"""

import json


def role(name: str) -> str:
    *folders, base = name.lower().split("/")
    if base.startswith("test") or "test" in folders:
        return "test"
    return "validation" if base.startswith("val") or {"val", "valid", "validation"} & {*folders} else "train"


def detect_encoding(head: bytes) -> str:
    """By the byte-order mark. Without one, UTF-16 has a control code, often a zero, in nearly every other byte."""
    if (marked := json.detect_encoding(head)) in ("utf-16", "utf-32"):
        return marked
    for encoding, high, low in (("utf-16-le", head[1::2], head[::2]), ("utf-16-be", head[::2], head[1::2])):
        wide = sum(byte < 32 for byte in high) > 0.7 * len(high) and high.count(0) > 0.05 * len(high)
        if len(high) > 3 and wide and low.count(0) < 0.1 * len(low):
            return encoding
    return "utf-8"
