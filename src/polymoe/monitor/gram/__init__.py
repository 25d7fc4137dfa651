"""Adds up the captured gradients, exactly or in a sketch, and gives their Gram matrices."""
