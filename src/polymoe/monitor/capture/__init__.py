"""Gets each group's weight gradients out of autograd."""
