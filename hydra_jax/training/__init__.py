"""Training: the optimizer, the step, the loop, and what a run stores and shows."""
