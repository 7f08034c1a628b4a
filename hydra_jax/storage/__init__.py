"""What is kept on disk: the run's folder, checkpoints, exports and imports."""
