"""A model over ranks: its mesh, split experts, sharding and gradient sums. All of it also works with no process group.

Shape suffixes: N tokens of this rank, R rows that are sent or received, K choices a token, P ranks that share a layer's
experts, C chunks, H hidden size.
"""
