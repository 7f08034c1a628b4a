"""The earlier name of `common.reshaping`."""

from pallas_kernels.common.reshaping import fence as fence
from pallas_kernels.common.reshaping import reshape as reshape
