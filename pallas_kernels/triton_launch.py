"""The earlier name of `common.triton_launch`."""

from pallas_kernels.common.triton_launch import launch as launch
from pallas_kernels.common.triton_launch import triton_obstacle as triton_obstacle
