"""What a monitor has learnt over steps, and what follows from it: intervals, verdicts and findings. NumPy only.

Shape suffixes are those of `polymoe.monitor`.
"""
