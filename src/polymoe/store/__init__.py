"""The run folder's versioned formats, as described in docs/reference/runs.md."""
