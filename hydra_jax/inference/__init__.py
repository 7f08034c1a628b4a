"""Using a trained model: loading, evaluation and generation."""
