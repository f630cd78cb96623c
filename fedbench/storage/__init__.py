"""What a run writes: its folder, its result files, checkpoints and resume points."""
