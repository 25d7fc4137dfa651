"""Adds those gradients up, exactly or in a sketch, and gives their Gram matrices."""
