"""Counts what the device is asked to do, on all threads."""

import sys
from collections import Counter
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path

import torch

_LIBRARIES = Path(torch.__file__).parent, Path(__file__).parent
_open = []


@dataclass(eq=False)
class Counts:
    """A place reads like "polymoe/kernels/rows.py:81", or is "autograd" for one of PyTorch's own derivatives."""

    operators: Counter = field(default_factory=Counter)
    """By name, without views and allocations."""
    places: Counter = field(default_factory=Counter)
    """The same operators, by place."""
    waits: Counter = field(default_factory=Counter)
    """By place, the times that the host would wait for a GPU's queue to drain."""


@contextmanager
def counting():
    _open.append(counts := Counts())
    try:
        yield counts
    finally:
        _open.remove(counts)


def count_operator(name, times=1):
    for counts in _open:
        counts.operators[name] += times
        counts.places[_place()] += times


def count_wait():
    for counts in _open:
        counts.waits[_place()] += 1


def _place():
    frame = sys._getframe()
    while frame and not _short_name(frame.f_code.co_filename):
        frame = frame.f_back
    return f"{_short_name(frame.f_code.co_filename)}:{frame.f_lineno}" if frame else "autograd"


@cache
def _short_name(file):
    """Returns None for the files of PyTorch and of the simulation."""
    if any(map(Path(file).is_relative_to, _LIBRARIES)):
        return None
    for root in ("/site-packages/", "/src/"):
        file = file.rpartition(root)[2]
    return file.removeprefix(f"{Path(__file__).parents[3]}/")
