"""Takes the noise out of Gram matrices, and sums them in a bounded number of blocks of consecutive steps."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

Array = NDArray[Any]

# When all are full, neighbours merge. Long blocks also absorb the correlation between nearby steps.
MAX_BLOCKS = 32
# In squared norm, relative to a task's median block.
_MAX_LEVERAGE = 2


class Evidence:
    """Pairs are the upper triangle. Each product's expectation is its weight times the inner product of the two
    tasks' mean gradients, so entries are summed over steps first and divided last."""

    def __init__(self, num_cells: int, num_tasks: int) -> None:
        self.first_P, self.second_P = np.triu_indices(num_tasks)
        self.products_BCP = np.zeros((MAX_BLOCKS, num_cells, len(self.first_P)), np.float32)
        self.weights_BP = np.zeros((MAX_BLOCKS, len(self.first_P)))
        self.squares_BT = np.zeros((MAX_BLOCKS, num_tasks))
        self.last_step_B = np.zeros(MAX_BLOCKS, np.int64)
        self.squares_CT, self.steps_T = np.zeros((num_cells, num_tasks)), np.zeros(num_tasks, np.int64)
        # A task's squared norm without and with its noise, over the steps in which it had both halves.
        self.signal_CT, self.noisy_CT = np.zeros((2, num_cells, num_tasks))
        self.examples_T = np.zeros(num_tasks, np.int64)
        self.num_steps, self.block_size = 0, 1

    @property
    def num_blocks(self) -> int:
        return -(-self.num_steps // self.block_size)

    def add(
        self, step: int, gram_CGG: Array, examples_T2: Array, weight_T: ArrayLike = 1.0, shared_samples: bool = False
    ) -> None:
        """`weight_T` is each example's factor in the loss. With `shared_samples`, all tasks have the same examples."""
        num_tasks, first, second = len(examples_T2), self.first_P, self.second_P
        gram_CT2T2, is_diagonal_P = gram_CGG.reshape(-1, num_tasks, 2, num_tasks, 2), first == second
        products_CP, weights_P = _independent_products(gram_CT2T2, examples_T2, first, second, shared_samples)

        if self.num_steps == MAX_BLOCKS * self.block_size:
            self._merge_neighbours()
        block = self.num_steps // self.block_size
        weight_T = np.broadcast_to(weight_T, num_tasks)
        weight_T = np.where(np.isfinite(weight_T) & (weight_T > 0), weight_T, np.inf)  # such a task tells nothing
        self.products_BCP[block] += products_CP / (weight_T[first] * weight_T[second])
        self.weights_BP[block] += weights_P * np.isfinite(weight_T[first] * weight_T[second])
        self.last_step_B[block] = step
        self.num_steps += 1

        squares_CT, examples_T = np.einsum("ctatb->ct", gram_CT2T2, dtype=np.float64), examples_T2.sum(axis=1)
        self.squares_CT += squares_CT
        self.squares_BT[block] += squares_CT.sum(axis=0) / weight_T**2
        self.steps_T += examples_T > 0
        self.examples_T += examples_T
        self.signal_CT += products_CP[:, is_diagonal_P] * examples_T**2 / weights_P[is_diagonal_P].clip(min=1)
        self.noisy_CT += squares_CT * examples_T2.all(axis=1)

    def damping(self) -> Array:
        """Returns how much each block counts, [B, P]. A run's first gradients can be so large that at full weight they
        would outweigh all later evidence and leave every interval as wide as that of one step.

        A block goes by its neighbours' size. Going by its own would trim large examples, and so shift the mean.
        """
        squares_BT = self.squares_BT[: self.num_blocks]
        around_BT = np.pad(squares_BT, [(1, 1), (0, 0)], mode="reflect")
        limit_T = _MAX_LEVERAGE * np.ma.median(np.ma.masked_equal(squares_BT, 0), axis=0).filled(1)
        factor_BT = np.sqrt(limit_T / np.maximum(np.sqrt(around_BT[:-2] * around_BT[2:]), limit_T))
        return factor_BT[:, self.first_P] * factor_BT[:, self.second_P]

    def _merge_neighbours(self) -> None:
        half = MAX_BLOCKS // 2
        for sums in (self.products_BCP, self.weights_BP, self.squares_BT):
            sums[:half] = sums[0::2] + sums[1::2]
            sums[half:] = 0
        self.last_step_B[:half] = self.last_step_B[1::2].copy()
        self.block_size *= 2

    def arrays(self) -> dict[str, Array]:
        used = slice(self.num_blocks)
        return {
            "products": self.products_BCP[used],
            "weights": self.weights_BP[used],
            "block_squares": self.squares_BT[used],
            "last_step": self.last_step_B[used],
            "squares": self.squares_CT,
            "steps": self.steps_T,
            "signal": self.signal_CT,
            "noisy": self.noisy_CT,
            "examples": self.examples_T,
            "sizes": np.array([self.num_steps, self.block_size]),
        }

    def restore(self, saved: Mapping[str, Array]) -> None:
        self.num_steps, self.block_size = saved["sizes"].tolist()
        for name, array in self.arrays().items():
            array[...] = saved[name]


def debiased_gram(gram_GG: Array, examples_T2: Array) -> Array:
    """Gives one step's [T, T] without the noise on its diagonal. An entry that the step cannot give is NaN."""
    num_tasks, examples_T = len(examples_T2), examples_T2.sum(axis=1)
    first, second = np.indices((num_tasks, num_tasks)).reshape(2, -1)
    gram_1T2T2 = gram_GG.reshape(1, num_tasks, 2, num_tasks, 2)
    products_1P, pairs_P = _independent_products(gram_1T2T2, examples_T2, first, second, shared_samples=False)
    gram_P = products_1P[0] * (examples_T[first] * examples_T[second]) / np.where(pairs_P > 0, pairs_P, np.nan)
    return gram_P.reshape(num_tasks, num_tasks)


def _independent_products(
    gram_CT2T2: Array, examples_T2: Array, first_P: Array, second_P: Array, shared_samples: bool
) -> tuple[Array, Array]:
    """Noise adds to a product only where both sides have the same examples, so such halves are left out.

    Returns the sum of the other halves' products [C, P], and the number of pairs of examples in it [P].
    """
    products_CP, pairs_P = np.zeros((len(gram_CT2T2), len(first_P))), np.zeros(len(first_P))
    for left, right in np.ndindex(2, 2):
        is_independent_P = (left != right) | ((first_P != second_P) & (not shared_samples))
        products_CP += gram_CT2T2[:, first_P, left, second_P, right] * is_independent_P
        pairs_P += examples_T2[first_P, left] * examples_T2[second_P, right] * is_independent_P
    return products_CP, pairs_P


def in_section(name: str, arrays: Mapping[str, Array]) -> dict[str, Array]:
    """Names a part's arrays for the stored form. `section` takes them out again."""
    return {f"{name}.{key}": array for key, array in arrays.items()}


def section(name: str, arrays: Mapping[str, Array]) -> dict[str, Array]:
    return {key.removeprefix(f"{name}."): arrays[key] for key in arrays if key.startswith(f"{name}.")}
