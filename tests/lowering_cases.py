"""What a step that is lowered for a GPU must hold, on one device and on a mesh."""

import re


def assert_the_layers_share_the_fused_kernels(program):
    """Then depth costs no lowering time."""
    kernels = re.findall(r"custom_call @mosaic_gpu.*?((?:mamba3|up|down|branch|head)_\w+)_mosaic_gpu", program)
    assert {"mamba3_scalar_gradients", "down_swiglu_gradient", "branch_norm_gradients", "head_odds"} <= set(kernels)
    assert max(map(kernels.count, kernels)) <= 2
