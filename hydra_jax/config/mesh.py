"""What `--mesh` asks for, and what is known of such devices without having one."""

import re
from typing import NamedTuple

from hydra_jax.base.errors import HydraError

MAX_DEVICES = 999_999
MAX_DEFAULT_FSDP = 8  # The GPUs that NVLink usually joins.


class Card(NamedTuple):
    """A GPU model's specifications, from NVIDIA's data sheets."""

    capability: tuple[int, int]
    memory_gib: float
    peak_flops: float
    """Dense bfloat16 FLOP/s."""


# A device takes the first entry whose name is in its kind, so specific names come before general ones.
CARDS = {
    "H200 NVL": Card((9, 0), 140, 835e12),
    "H200": Card((9, 0), 140, 989e12),
    "H100 NVL": Card((9, 0), 93, 835e12),
    "H100 PCIe": Card((9, 0), 79, 756e12),
    "H100": Card((9, 0), 79, 989e12),
    "A100-SXM4-40GB": Card((8, 0), 40, 312e12),
    "A100-PCIE-40GB": Card((8, 0), 40, 312e12),
    "A100": Card((8, 0), 80, 312e12),
}


class Request(NamedTuple):
    """A number of devices of one kind, over all hosts."""

    devices: int
    kind: str

    @classmethod
    def parse(cls, text: str) -> "Request":
        match = re.fullmatch(r"([1-9]\d{0,5})x([A-Z][\w -]*)", str(text).strip(), re.IGNORECASE | re.ASCII)
        if match is None:
            raise HydraError(
                f"--mesh must be a count and a kind of device, such as 8xH200 or 8xcpu, not {text!r}. The count is "
                f"between 1 and {MAX_DEVICES:,}."
            )
        return cls(int(match[1]), match[2])

    @property
    def is_cpu(self) -> bool:
        return self.kind.lower() == "cpu"

    def __str__(self) -> str:
        return f"{self.devices}x{self.kind}"


def is_called(name: str, device_kind: str) -> bool:
    """Whether the name is among the kind's words: an "NVIDIA A100-SXM4-80GB" is an a100, and not an A10."""
    wanted, words = (" ".join(re.findall(r"[a-z0-9]+", text.lower())) for text in (name, device_kind))
    return f" {wanted} " in f" {words} "


def card_of(device_kind: str) -> Card | None:
    return next((card for name, card in CARDS.items() if is_called(name, device_kind)), None)


def mesh_shape(devices: int, fsdp: int | None, batch: int) -> tuple[int, int]:
    """The sizes of the data and the FSDP axis."""
    if batch % devices:
        raise HydraError(
            f"--batch ({batch}) must be a multiple of the number of devices ({devices}). Change it, or name fewer "
            "devices with --mesh."
        )
    fsdp = fsdp or max(size for size in range(1, MAX_DEFAULT_FSDP + 1) if devices % size == 0)
    if devices % fsdp:
        raise HydraError(f"--fsdp ({fsdp}) must divide the number of devices ({devices})")
    return devices // fsdp, fsdp
