"""The earlier names of `common.in_place`."""

from pallas_kernels.common.in_place import from_refs, to_refs

thaw, freeze = to_refs, from_refs
