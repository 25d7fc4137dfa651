"""Gets each half's weight gradients out of autograd."""
