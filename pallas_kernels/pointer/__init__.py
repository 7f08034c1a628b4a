"""The pointer's softmax over earlier positions, which never stores length x length scores."""

from pallas_kernels.pointer.op import choose_backend, pointer
from pallas_kernels.pointer.reference import EMPTY, pointer_reference

__all__ = ["EMPTY", "choose_backend", "pointer", "pointer_reference"]
