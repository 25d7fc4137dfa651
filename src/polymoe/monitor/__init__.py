"""Measures each task's gradient, and its choices of experts, in the backward pass that training takes anyway.

`monitor.py` has `polymoe.Monitor`. `catalog.py` lists what it watches, `capture/` gets those gradients out of autograd,
and `gram/` adds them up. What a monitor learns over many steps is in `polymoe.evidence`.

Six words have one meaning here:

- A **group** is something on which tasks are compared: a layer's experts, a router, any watched module, or an input.
- A **cell** is one Gram matrix of a group. A group of experts has a cell for each expert, and any other has one.
- A **slot** is one parameter, seen as a matrix for each cell.
- A **unit** is the slots that belong to exactly the same groups. Groups overlap and units do not, so gradients are
  added up by unit, and a group's Gram matrix is the sum of its units'.
- A **half** is one of two parts of a task's examples in a step. The halves' inner product has no bias from noise.
  Task t has the halves 2t and 2t + 1, and the id 2T stands for padding. To the kernel, the halves are its "groups".
- The **prefix** is the leading tokens that tasks have in common, and all others are a task's **own tokens**. If there
  is one, a measured step gives half h's prefix the id 2T + h, as if it were another task's. Padding is then 4T.

Shape suffixes: T tasks, G = 2T halves, P pairs of tasks, E experts, C cells, B blocks of steps, N tokens, R rows,
O and I a weight's outputs and inputs, V values.
"""
