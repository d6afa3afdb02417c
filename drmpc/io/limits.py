"""How large a file may be."""

from pathlib import Path

MAX_BYTES = 2_000_000_000
MAX_UNPACKED_TEXT = 500_000_000  # Less than for plain text, since only unpacking tells the size.
MAX_UNPACKED_WORKBOOK = 200_000_000  # About 5 million cells, all of which become Python objects.
MAX_VALUES = 50_000_000


def check_size(path: Path) -> None:
    """Refuse a file that is missing or past the size limit."""
    if path.is_dir():
        raise FileNotFoundError(f"{path} is a folder, not a file")
    if not path.is_file():
        raise FileNotFoundError(f"no such file: {path}")
    if path.stat().st_size > MAX_BYTES:
        raise ValueError(f"{path} has {path.stat().st_size:,} bytes; files are limited to {MAX_BYTES:,}")


def check_values(label: str, count: int) -> None:
    if count > MAX_VALUES:
        raise ValueError(f"{label}: {count:,} values are more than the limit of {MAX_VALUES:,}")
