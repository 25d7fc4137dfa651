"""Starts a job from a run or a PEFT adapter, whose weights become the first values of the job's own."""
