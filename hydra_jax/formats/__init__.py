"""Models as files: our own folder, NF12, and the layout of the official `mamba_ssm` package."""
