"""Run folders in, one HTML file out. Loads no model, and needs no torch.

Python decides every number and verdict, and writes the sentences and tables. The scripts in `assets` only draw.
Shape suffixes are those of `polymoe.monitor`, and L layers.
"""

from polymoe.report.page import write_report

__all__ = ["write_report"]
