"""GPU kernels and their plain-JAX twins, a folder per op. Nothing here depends on the rest of HYDRA."""
