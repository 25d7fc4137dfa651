"""Each task's eval loss and generated answers, in a run and for `polymoe eval` and `polymoe predict`."""
