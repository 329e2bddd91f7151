"""A run around a loop: its folder, resuming, saving, signals, and restarts of lost workers."""
