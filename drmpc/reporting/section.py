"""A heading of a report, and what stands under it."""

import base64
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from drmpc.reporting import figures
from drmpc.reporting.tables import Table

if TYPE_CHECKING:
    from matplotlib.figure import Figure


@dataclass(frozen=True)
class Section:
    """One that has only its `text` is false, and is left out. So is a table without rows.

    Attributes:
        title: The heading.
        text: How to read what follows.
        figure: Its plots.
        tables: Its tables.
        items: Sentences, as a list.
        code: Lines that keep their layout.
    """

    title: str
    text: str = ""
    figure: "Figure | None" = None
    tables: Sequence[Table] = ()
    items: Sequence[str] = ()
    code: str = ""

    @property
    def image(self) -> str:
        """The figure as a PNG in base 64."""
        return "" if self.figure is None else base64.b64encode(figures.png(self.figure)).decode()

    def __bool__(self) -> bool:
        return (
            self.figure is not None
            or any(table.rows for table in self.tables)
            or bool(self.items or self.code)
        )
