"""The run folder's versioned formats, as described in docs/runs.md."""
