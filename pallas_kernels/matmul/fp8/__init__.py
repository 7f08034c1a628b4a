"""Training matmuls with 8-bit factors."""
