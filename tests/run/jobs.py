"""Compares runs that were trained on different ranks."""

import pytest
import torch
import torch.distributed.checkpoint as dcp

from polymoe.run.checkpoint.tensor_files import load_tensors
from polymoe.store.folder import RunFolder
from tests.helpers.projects import Project


def steady_project(folder, family="granitemoe", **changes):
    """Without dropout, which differs between ranks."""
    folder.mkdir(exist_ok=True)
    return Project(folder, family, attention_dropout=0.0, **changes)


def stored(project, run, step=None):
    """Every tensor of a checkpoint, whole. By default, of the last."""
    checkpoint = [c for c in RunFolder(project.folder / run).checkpoints.all() if step in (None, c.step)][-1]
    index = dcp.FileSystemReader(checkpoint.path).read_metadata().state_dict_metadata
    tensors = {name: torch.empty(entry.size, dtype=entry.properties.dtype) for name, entry in index.items()}
    load_tensors(tensors, checkpoint)
    return tensors


def assert_close_runs(project, first, second):
    """The moments are compared too, since AdamW's update would hide a gradient of the wrong scale."""
    for expected, found in zip(project.metrics(first), project.metrics(second), strict=True):
        assert found == pytest.approx(expected, rel=1e-5, abs=1e-5), second
    torch.testing.assert_close(stored(project, second), stored(project, first), rtol=1e-4, atol=1e-5)
