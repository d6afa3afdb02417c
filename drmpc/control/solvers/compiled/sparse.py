"""A sparse matrix at each node, whose entries are rows of an (entry, node) array."""

import numpy as np

from drmpc._shared.jit import helper_inline
from drmpc._shared.lanes import Lanes, fma, load
from drmpc._shared.structs import Offsets, Struct
from drmpc._shared.types import Array, Indices


class Sparse(Struct):
    """The nonzeros of row i are those from `starts[i]` to before `starts[i + 1]`.

    Args:
        pattern: As in `Patterns`.
        rows: How many the matrix has.
    """

    starts: Offsets
    entries: Offsets
    columns: Offsets

    def __init__(self, pattern: Indices, rows: int) -> None:
        entries, row, columns = pattern[np.argsort(pattern[:, 1], kind="stable")].T
        starts = np.searchsorted(row, np.arange(rows + 1))
        super().__init__(
            starts=starts.astype(np.uint64),
            entries=entries.astype(np.uint64),
            columns=columns.astype(np.uint64),
        )

    def pattern(self) -> Indices:
        """As in `Patterns`."""
        rows = np.arange(len(self.starts) - 1).repeat(np.diff(self.starts).astype(int))
        return np.column_stack([self.entries[: len(rows)], rows, self.columns[: len(rows)]]).astype(np.int64)


@helper_inline
def add_product(
    sums: Lanes, matrix: Sparse, row: int, values: Array, at: int, source: Array, source_at: int, count: int
) -> Lanes:
    """sums + matrix[row] @ source, with the matrices of `count` nodes from `at`, and the source's from `source_at`."""
    entries = matrix.entries
    columns = matrix.columns
    for index in range(matrix.starts[row], matrix.starts[row + 1]):
        factors = load(values, (entries[index], at), count)
        sums = fma(factors, load(source, (columns[index], source_at), count), sums)
    return sums


@helper_inline
def add_step_product(
    sums: Lanes, matrix: Sparse, row: int, values: Array, at: int, source: Array, source_at: int, count: int
) -> Lanes:
    """As `add_product`, for a source of whole vectors that were just stored. Loading a part of one would stall."""
    entries = matrix.entries
    columns = matrix.columns
    for index in range(matrix.starts[row], matrix.starts[row + 1]):
        sums = fma(load(values, (entries[index], at), count), load(source, (columns[index], source_at)), sums)
    return sums
