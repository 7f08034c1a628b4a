"""The official kernels of `mamba-ssm`, run from an unpacked source distribution. Needs torch and einops."""

import functools
import importlib
import importlib.util
import sys
import types
from pathlib import Path

import torch
from timing import milliseconds, profile_kernels

# What the official autotuner picks on an H200: module, kernel, warps, stages, register cap, and constants.
H200_WINNERS = [
    ("mamba3_siso_fwd", "mamba3_siso_fwd_kernel", 4, 2, None, {}),
    ("mamba3_siso_bwd", "mamba3_siso_bwd_kernel_dzdo", 8, 1, 128, {"CHUNK_SIZE": 32}),
    ("mamba3_siso_bwd", "mamba3_siso_bwd_kernel_dqkv", 4, 2, 256, {}),
    ("mamba3_siso_bwd", "mamba3_siso_bwd_kernel_rotary_bias_angles", 4, 2, 256, {}),
    ("mamba3_siso_bwd", "mamba3_siso_bwd_kernel_ddt_dtrap_dinput_states", 4, 2, None, {"CHUNK_SIZE": 128}),
    ("angle_dt", "angle_dt_fwd_kernel", 2, 3, None, {}),
    ("angle_dt", "angle_dt_bwd_kernel", 2, 3, None, {}),
]
MIMO_BUILDERS = [("_fwd", "mamba_mimo_fwd"), ("_bwd", "mamba_mimo_bwd_fwd"), ("_bwd", "mamba_mimo_bwd_bwd")]


def load(source: Path, *, autotune: bool):
    """Returns `mamba3_siso_combined`. The package's `__init__` is skipped, since it imports a compiled extension."""
    if not (source / "mamba_ssm").is_dir():
        sys.exit(f"{source} has no mamba_ssm folder: unpack the source distribution of mamba-ssm there")
    sys.modules["mamba_ssm"] = package = types.ModuleType("mamba_ssm")
    package.__path__ = [str(source / "mamba_ssm")]

    def module(name):
        return importlib.import_module(f"mamba_ssm.ops.triton.mamba3.{name}")

    for file, name, *winner in [] if autotune else H200_WINNERS:
        kernel = getattr(module(file), name)
        kernel.configs = [c for c in kernel.configs if [c.num_warps, c.num_stages, c.maxnreg, c.kwargs] == winner]
        if not kernel.configs:
            sys.exit(f"this version of {name} lacks the recorded configuration: pass --autotune")
    return module("mamba3_siso_combined").mamba3_siso_combined


def load_mimo(rank):
    """After `load`, the TileLang scan at its recommended chunk size. Its first call compiles for minutes."""
    if not importlib.util.find_spec("tilelang"):
        sys.exit("the official MIMO kernels need TileLang: pip install tilelang==0.1.8")

    def module(suffix):
        return importlib.import_module(f"mamba_ssm.ops.tilelang.mamba3.mamba3_mimo{suffix}")

    for suffix, name in MIMO_BUILDERS:
        setattr(module(suffix), name, _remembering(getattr(module(suffix), name)))
    return functools.partial(module("").mamba3_mimo, chunk_size=64 // rank, rotary_dim_divisor=4, dtype=torch.bfloat16)


def _remembering(build):
    """The official code traces each kernel again at every call, which takes far longer than the kernel runs."""
    kernels = {}

    def built(*arguments, **options):
        if (key := repr((arguments, options))) not in kernels:  # Its symbolic sizes are equal only by name.
            kernels[key] = build(*arguments, **options)
        return kernels[key]

    return built


def operands(projection, weights, layout):
    """Our operands as the official kernels take them, contiguous and with the norms and activations already applied."""
    rows, length, _ = projection.shape
    raw = {name: projection[..., span] for name, span in layout.columns.items()}
    dt = torch.nn.functional.softplus(raw["dt"].float() + weights.dt_bias)
    rate = torch.where(raw["A"] >= 0, 1 + raw["A"].float(), 1 / (1 - raw["A"].float())).clamp(min=1e-4)
    # The official SISO kernels pair adjacent channels, and the MIMO ones channels half a state apart.
    quarters = torch.arange(layout.state_size, device=projection.device).reshape(4, layout.angles)
    order = torch.cat([quarters[:2].T.flatten(), *quarters[2:]] if layout.rank == 1 else [*quarters[[0, 2, 1, 3]]])
    ranks = (layout.rank,) * (layout.rank > 1)

    def normalised(name, scale):
        vectors = raw[name].float().reshape(rows, length, *ranks, 1, -1)
        return torch.nn.functional.rms_norm(vectors, scale.shape, scale, eps=1e-5)[..., order].bfloat16()

    named = {
        "Q": normalised("C", weights.C_norm),
        "K": normalised("B", weights.B_norm),
        "V": raw["x"].reshape(rows, length, layout.heads, -1),
        "ADT": (-rate * dt).mT,
        "DT": dt.mT,
        "Trap": raw["trap"].mT,
        "Q_bias": weights.C_bias[..., order],
        "K_bias": weights.B_bias[..., order],
        "Angles": raw["angle"][:, :, None].expand(-1, -1, layout.heads, -1),
        "D": weights.D,
        "Z": raw["z"].reshape(rows, length, layout.heads, -1),
    }
    if ranks:
        named |= {"MIMO_V": weights.mimo_x, "MIMO_Z": weights.mimo_z, "MIMO_Out": weights.mimo_o}
        named["Angles"] = named["Angles"].float()
    return {name: operand.contiguous().detach().requires_grad_() for name, operand in named.items()}


def wait(_):
    torch.cuda.synchronize()


def least_milliseconds(launch):
    """The lesser of the elapsed time per launch and the time that the GPU spends in kernels and copies."""
    elapsed = milliseconds(launch, wait)
    costs, _ = profile_kernels(launch, wait, launches=20)
    return min(elapsed, costs.total())
