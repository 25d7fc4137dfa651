"""Per-task gradient and routing statistics.

`monitor.py` is `polymoe.Monitor`. What it leaves behind is in `polymoe.evidence`.

Shape suffixes: T tasks, G = 2T halves (task t owns 2t and 2t + 1), P pairs of tasks, E experts, C cells (one for an
expert, or for any other group), B blocks of steps, R rows, O and I a weight's outputs and inputs, V values.
"""
