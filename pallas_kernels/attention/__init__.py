"""Causal softmax attention within documents and a window, which never stores length x length scores or masks."""

from pallas_kernels.attention.op import attention, choose_backend
from pallas_kernels.attention.reference import attention_reference

__all__ = ["attention", "attention_reference", "choose_backend"]
