"""An exchange is two all-to-alls: dispatch takes tokens to their experts' ranks, and combine brings results back."""
