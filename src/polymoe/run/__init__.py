"""Config in, run folder out: training, evaluation, checkpoints and export."""
