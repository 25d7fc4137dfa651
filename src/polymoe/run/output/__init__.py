"""Where a run reports: the console, TensorBoard and W&B, and callbacks."""
