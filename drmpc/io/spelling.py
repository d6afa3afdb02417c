"""How cells spell numbers, times and the lack of a value."""

import re
from typing import TYPE_CHECKING

import numpy as np

from drmpc._shared.types import Array

if TYPE_CHECKING:
    import pandas as pd

NUMBER = re.compile(r"[-+−]?(?:[\d.,]*\d|\d{1,3}(?:[\s'’]\d{3})+(?:[.,]\d+)?)[.,]?([eE][-+]?\d+)?")
EITHER = re.compile(r"[-+]?[1-9]\d{0,2}[.,]\d{3}")  # 1,234 is a fraction or a thousand.
# A number with a decimal mark. Its digits may be grouped by the other mark.
FRACTION = re.compile(r"[-+]?(?:0?|[1-9]\d*|\d{1,3}(?:([.,])\d{3})+)(?!\1)(?P<mark>[.,])\d+(?:[eE][-+]?\d+)?")

WEEKDAY = r"(?:(?:Mon|Tue|Wed|Thu|Fri|Sat|Sun)[a-z]*,? )?"
_DIGITS_DATE = r"\d{1,4}[-/.]\d{1,2}[-/.]\d{1,4}"  # 2024-01-31, 31.01.2024 and 1/31/24
# 31-Jan-24, 31JAN2024 and Jan 31, 2024
_WORDED_DATE = r"\d{1,4}[-/. ]*MONTH[-/., ]*(?:\d\d){1,2}|MONTH[-/. ]+\d{1,2}[-/., ]+(?:\d\d){1,2}"
DATE = f"{_DIGITS_DATE}|{_WORDED_DATE.replace('MONTH', '[A-Za-z]{3,9}')}"
# Without a time of day, only the month tells a date from a tag such as 10TIC01 or 10-TIC-01.
_ENGLISH_MONTH = (
    "(?i:jan(?:uary)?|feb(?:ruary)?|mar(?:ch)?|apr(?:il)?|may|june?|july?|aug(?:ust)?|sep(?:t|tember)?"
    "|oct(?:ober)?|nov(?:ember)?|dec(?:ember)?)"
)
_FOREIGN_DATE = r"\d\d?[-/. ]+[A-Za-z][a-z]{2,8}[-/., ]+(?:\d\d){1,2}"  # 31-Okt-24
_SURE_DATE = f"{_DIGITS_DATE}|{_WORDED_DATE.replace('MONTH', _ENGLISH_MONTH)}|{_FOREIGN_DATE}"
DATE_ALONE = re.compile(rf"{WEEKDAY}(?:{_SURE_DATE})(?: 00:00:00)?")  # A spreadsheet's date has that time.
DATE_AND_TIME = re.compile(rf"{WEEKDAY}(?:{DATE})(?:[\s,:_]+\d+:|[T ]\d\d).*|\d{{8}}[T ]\d\d:?\d\d.*")
TIME_ALONE = re.compile(r"(?:\d+ days?,? )?\d+:\d\d.*")

BLANKS = {"", "-", "nan", "na", "n/a", "#n/a", "null", "none", "inf", "-inf"}
# What historians and spreadsheets write for a value that they do not have
NO_VALUE = re.compile(
    r"(?:bad|uncertain|questionable|suspect|invalid|no[ _]data|i/o[ _]timeout|comm[ _]fail|calc[ _]failed"
    r"|shutdown|scan[ _]off|pt[ _]created|(?:over|under)[ _]?range|#[a-z]|\[-\d+\]).*",
    re.IGNORECASE,
)
SWITCHES = {"on": 1.0, "off": 0.0, "true": 1.0, "false": 0.0}


def is_time(cell: str) -> bool:
    return any(pattern.fullmatch(cell) for pattern in (DATE_ALONE, DATE_AND_TIME, TIME_ALONE))


def is_data(cell: str) -> bool:
    """Whether it is a number or a time, as a name or a unit is not."""
    return bool(NUMBER.fullmatch(cell)) or is_time(cell)


def lacks_value(cell: str) -> bool:
    return cell.casefold() in BLANKS or bool(NO_VALUE.fullmatch(cell))


def parse_numbers(texts: "pd.Series", decimal: str) -> Array:
    """Numbers, also with a typeset minus or grouped digits. Anything else becomes NaN."""
    other_mark = "," if decimal == "." else "."
    group = f"[{other_mark}'’ \u00a0\u202f]"
    mark = re.escape(decimal)
    whole = rf"(?:[0-9]+|[1-9][0-9]{{0,2}}(?:{group}[0-9]{{3}})+)"
    texts = texts.str.replace("−", "-")
    valid = texts.str.fullmatch(rf"[-+]?(?:{whole}(?:{mark}[0-9]*)?|{mark}[0-9]+)(?:[eE][-+]?[0-9]+)?")
    plain = texts[valid].str.replace(group, "", regex=True).str.replace(decimal, ".")
    numbers = np.full(len(texts), np.nan)
    numbers[valid.to_numpy()] = plain.astype("float64[pyarrow]").to_numpy(float)
    return numbers
