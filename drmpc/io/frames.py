"""Tables whose columns have types: DataFrames, and Parquet and Feather files."""

from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from drmpc.io.limits import check_values
from drmpc.io.table import HEAD_ROWS, Table

if TYPE_CHECKING:
    import pandas as pd

ARROW_FORMATS = {".parquet": "parquet", ".pq": "parquet", ".feather": "feather"}


class Frame(Table):
    """A DataFrame. The levels of its index are columns too, as they would be in its CSV file.

    Args:
        label: What errors call it.
        frame: The DataFrame, or at least its first rows.
        decimal: The decimal mark of numbers that it holds as text.
        load: Gives all rows of some named columns, where `frame` has only the first.
    """

    commas_separate = True  # In a program, a point is a decimal point.

    def __init__(
        self,
        label: str,
        frame: "pd.DataFrame",
        decimal: str | None,
        load: Callable[[list[str]], "pd.DataFrame"] | None = None,
    ) -> None:
        import pandas as pd

        index = frame.index
        self._levels = range(index.nlevels)
        if isinstance(index, pd.RangeIndex) and index.name is None:
            self._levels = range(0)
        taken = {None, *frame.columns}
        names = ["" if index.names[level] in taken else str(index.names[level]) for level in self._levels]
        names += [
            "_".join(map(str, name)) if isinstance(name, tuple) else str(name) for name in frame.columns
        ]
        super().__init__(label, names, decimal, index=0 if len(self._levels) == 1 else None)
        self._frame = frame
        self._load = load

    def head(self, place: int) -> list[str]:
        cells = self._column(self._frame, place).iloc[:HEAD_ROWS].dropna()
        return [str(cell).strip() for cell in cells]

    def texts(self, first: Sequence[int]) -> Iterator[tuple[int, "pd.Series"]]:
        worded = [place for place in first if self._column(self._frame, place).dtype.kind == "O"]
        for place, cells in self._columns(worded).items():
            yield place, cells.dropna().astype("str")

    def chunks(self, numbers: Sequence[int], labels: Sequence[int], decimal: str) -> Iterator["pd.DataFrame"]:
        yield self._columns([*numbers, *labels])

    def _columns(self, places: Sequence[int]) -> "pd.DataFrame":
        import pandas as pd

        if self._load is None or not places:
            columns = {place: self._column(self._frame, place) for place in places}
        else:
            names = {place: self.names[place] for place in places if place not in self._levels}
            frame = self._load(list(names.values()))
            columns = {place: self._column(frame, place) for place in places if place in self._levels}
            columns |= {place: frame[name] for place, name in names.items()}
        chunk = pd.DataFrame({place: cells.array for place, cells in columns.items()}, copy=False)
        chunk.index += 1
        return chunk

    def _column(self, frame: "pd.DataFrame", place: int) -> "pd.Series":
        if place in self._levels:
            return frame.index.get_level_values(place).to_series()
        return frame.iloc[:, place - len(self._levels)]


def open_arrow(path: Path, decimal: str | None) -> Frame:
    """A Parquet or Feather file, of which only the columns that are asked for are read."""
    from pyarrow import ArrowException, dataset

    try:
        file = dataset.dataset(path, format=ARROW_FORMATS[path.suffix.lower()])
        rows = file.count_rows()
        check_values(str(path), rows)
        head = file.head(HEAD_ROWS, batch_size=HEAD_ROWS, batch_readahead=0).to_pandas()
    except (ArrowException, OSError) as error:
        raise ValueError(f"{path} cannot be read as a {path.suffix} file: {error}") from None
    index = [name for name in file.schema.names if name not in map(str, head.columns)]

    def load(names: list[str]) -> "pd.DataFrame":
        check_values(str(path), rows * len(names))
        return file.to_table([*index, *names]).to_pandas().rename(columns=str)

    if not index:  # A range of numbers is no column, and comes back only with all rows.
        head.index = load([]).index[:HEAD_ROWS]
    return Frame(str(path), head, decimal, load)
