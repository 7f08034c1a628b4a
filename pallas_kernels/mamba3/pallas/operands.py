"""The earlier name of `bounds` and `mamba3.tables`."""

from pallas_kernels.mamba3.pallas.bounds import angle_bounds, make_bounds  # noqa: F401
from pallas_kernels.mamba3.tables import Tables, make_tables  # noqa: F401
