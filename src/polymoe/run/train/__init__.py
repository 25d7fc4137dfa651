"""`polymoe train`: the plan, the loop, and the step with its parts."""
