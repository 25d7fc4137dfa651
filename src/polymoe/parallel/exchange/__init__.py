"""The all-to-all that brings tokens to experts on other ranks, and the ways to hide it."""
