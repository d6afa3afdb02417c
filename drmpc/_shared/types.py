"""Names for the arrays that every layer passes around."""

from collections.abc import Callable, Mapping, Sequence
from typing import TypeAlias

import numpy as np
from numpy.typing import ArrayLike, NDArray

Array = NDArray[np.float64]
Indices = NDArray[np.int64]
Mask = NDArray[np.bool_]

# One value for each entry of some quantities: a flat array, or a mapping by name.
Values = ArrayLike | Mapping[str, ArrayLike]
# Known parameters by name: a value, an array by step, or a function of time.
Parameters = Mapping[str, ArrayLike | Callable[[float], ArrayLike]]
# What a JSON record can hold.
Json: TypeAlias = "bool | int | float | str | Sequence[Json] | Mapping[str, Json] | None"
