"""The kept draws, in arrays that grow in place."""

from collections.abc import Mapping

import numpy as np


class Draws:
    """Arrays that hold equally many draws of each chain, chain by chain."""

    def __init__(self, chains: int) -> None:
        self.arrays: dict[str, np.ndarray] = {}
        self.chains, self.count, self._capacity = chains, 0, 0

    def reserve(self, capacity: int) -> None:
        """Make room for this many draws of each chain. No view of the arrays may be in use."""
        for array in self.arrays.values():
            old, new = (x * (array.size // len(array)) for x in (self._capacity, capacity))
            array.resize((self.chains * capacity, *array.shape[1:]), refcheck=False)
            flat = array.reshape(-1)  # NumPy moves overlapping vectors without a temporary copy
            for chain in reversed(range(self.chains)):
                flat[chain * new : chain * new + old] = flat[chain * old : (chain + 1) * old]
        self._capacity = capacity

    def append(self, rows: Mapping[str, np.ndarray]) -> None:
        """Add arrays of shape `(chain, draw, ...)`."""
        count = 0
        for name, values in rows.items():
            _, count, *shape = values.shape
            if name not in self.arrays:
                self.arrays[name] = np.empty((self.chains * self._capacity, *shape), values.dtype)
            self._whole(name)[:, self.count : self.count + count] = values
        self.count += count

    def _whole(self, name: str) -> np.ndarray:
        return self.arrays[name].reshape(self.chains, self._capacity, *self.arrays[name].shape[1:])

    def by_chain(self) -> dict[str, np.ndarray]:
        return {name: self._whole(name) for name in self.arrays}
