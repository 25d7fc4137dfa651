"""Search over configs, and jobs on Ray. An Optuna study draws and records the trials, wherever they run."""
