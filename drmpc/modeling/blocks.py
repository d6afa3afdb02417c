"""Move blocking: the inputs are held over blocks of steps."""

from collections.abc import Sequence

import numpy as np

from drmpc._shared.checks import count
from drmpc._shared.types import Indices


def given_blocks(blocks: Sequence[int] | Indices | None) -> tuple[int, ...] | None:
    """A user's `blocks`, checked, as a tuple."""
    if blocks is None:
        return None
    lengths = blocks.tolist() if isinstance(blocks, np.ndarray) else blocks
    if isinstance(lengths, str | bytes) or not isinstance(lengths, Sequence):
        raise TypeError(f"blocks must be a list of lengths in steps, such as [1, 2, 4], got {blocks!r}")
    if not lengths:
        raise ValueError("blocks needs at least one length; leave it out for a new input at every step")
    return tuple(count(f"blocks[{index}]", length) for index, length in enumerate(lengths))


def blocks_over(horizon: int, blocks: tuple[int, ...] | None) -> tuple[int, ...]:
    """The lengths that fill the horizon: the last block lasts to its end."""
    if blocks is None:
        return (1,) * horizon
    if sum(blocks) > horizon:
        raise ValueError(
            f"blocks add up to {sum(blocks)} steps, more than the horizon of {horizon}; "
            "give fewer or shorter blocks, or a longer horizon"
        )
    return (*blocks[:-1], horizon - sum(blocks[:-1]))
