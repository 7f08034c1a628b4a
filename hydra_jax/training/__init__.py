"""The trainer, its step, the optimizer and the budget."""
