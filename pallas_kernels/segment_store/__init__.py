"""A store of HTM segments that are found by their context's address, so a visit costs the same at any capacity."""

from pallas_kernels.segment_store.layout import SLOTS, WORDS, Segments, Store, Visits, empty_store
from pallas_kernels.segment_store.op import choose_backend, look, visit

__all__ = ["SLOTS", "WORDS", "Segments", "Store", "Visits", "choose_backend", "empty_store", "look", "visit"]
