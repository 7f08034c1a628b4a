"""What a run shows and logs: metrics, the display, trackers, plots and profiles."""
