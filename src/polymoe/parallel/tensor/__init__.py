"""Tensor parallelism: ranks that share a microbatch split its tokens, and the heads and columns of its dense layers.

Each collective's backward is its adjoint, so the ranks differentiate one graph, whose loss is the sum of theirs. Every
weight's gradient is then the sum over the ranks that hold it, whichever tokens or heads each has used it for.

Shape suffixes: B rows and S positions of the microbatch, N its tokens, M those of one rank, H hidden size, I and O a
layer's inputs and outputs.
"""
