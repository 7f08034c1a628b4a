"""The earlier name of `states`."""

from pallas_kernels.mamba3.pallas.states import state_gradients  # noqa: F401
