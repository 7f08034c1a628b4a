"""A command's result, as aligned lines or as JSON."""

from typing import Any

from hydra_jax.base.console import printable
from hydra_jax.storage.run_folder import to_json


def print_fields(fields: dict[str, Any], *, as_json: bool = False, indent: str = "") -> None:
    if as_json:
        print(to_json(fields).decode(), end="")
        return
    for name, value in fields.items():
        if value in (None, [], {}):
            continue
        label = printable(f"{indent}{name}:")
        if isinstance(value, dict):
            print(label)
            print_fields(value, indent=indent + "  ")
        elif isinstance(value, float):
            print(f"{label:<23} {value:.{4 if value < 1000 else 0}f}")
        else:
            print(printable(f"{label:<23} {', '.join(value) if isinstance(value, list) else value}"))
