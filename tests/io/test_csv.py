import numpy as np
import pytest

import drmpc as dr
from drmpc.io import csv, delimited

CLEAN = "time,forecast,actual\nmon,1.5,-2\ntue,1200.25,4e-1\n"
VARIANTS = {
    "clean": CLEAN,
    "byte-order mark": "\ufeff" + CLEAN,
    "windows": CLEAN.replace("\n", "\r\n"),
    "semicolons": CLEAN.replace(",", ";"),
    "decimal commas": CLEAN.replace(",", ";").replace(".", ","),
    "quoted commas": 'time,forecast,actual\nmon,"1,5",-2\ntue,"1200,25","0,4"\n',
    "tabs": CLEAN.replace(",", "\t"),
    "aligned": "time  forecast actual\n mon      1.5     -2\n tue  1200.25    0.4\n",
    "title": "Load, north\n\n" + CLEAN,
    "padded title": "Load,,\nsite,north,2019\n" + CLEAN,
    "units": CLEAN.replace("\nmon", "\n,MW,MW\nmon"),
    "separator line": "sep=;\n" + CLEAN.replace(",", ";"),
    "letter case": CLEAN.replace("forecast", " Forecast ").replace("actual", "ACTUAL"),
    "empty rows": CLEAN.replace("\n", "\n\n,,\n"),
    "trailing separators": CLEAN.replace("\n", ",\n"),
    "grouped digits": "time;forecast;actual\nmon;1,5;−2\ntue;1.200,25;0,4\n",
}


@pytest.fixture
def read(tmp_path):
    def read(text, *arguments, saved_as="utf-8", **options):
        path = tmp_path / "table.csv"
        path.write_bytes(text.encode(saved_as))
        return dr.read_table(path, *arguments, **options)

    return read


@pytest.mark.parametrize("text", VARIANTS.values(), ids=VARIANTS)
def test_variants_give_the_same_table(read, text):
    table = read(text, ["forecast", "actual"], labels=["time"])
    assert table.to_dict("list") == {"time": ["mon", "tue"], "forecast": [1.5, 1200.25], "actual": [-2, 0.4]}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "is empty"),
        ("a,b\n", "no rows"),
        ("1,2\n3,4\n", "no header"),
        ("a,c\n1,2\n", "unknown name 'b'"),
        ("a,b,b\n1,2,3\n", "2 columns are named 'b'"),
        ("title\na,b\n1,2\n\n3,\n", "line 5: 'b' has no value"),
        ("a,b\n1,2\n3\n", "line 3: 'b' has no value"),
        ("a,b\n1,2\nNaN,NaN\n", "line 3: 'a' holds 'NaN'"),
        ("a,b\n1,inf\n", "line 2: 'b' holds 'inf'"),
        ("a,b\n1,2\nK,bar\n", "line 3: 'a' holds 'K'"),
        ("a,b\n1,True\n", "holds 'True'"),
        ("a,b\n1,5,2\n", "line 2: more cells"),
        ("a,b\n1,5,2,5\n", "more cells"),
        ("a,b\n1,2\n1,5,2,5\n", "line 3: more cells"),
        ("a;b\n1,234;2\n", "line 2: '1,234' could be a fraction or a thousand"),
        ("t,a,b\nmon,1,2\nTotal,1,2\n", "line 3: 'Total' looks like a summary"),
        ("a;b\n1,5;2.5\n", "holds '2.5'"),
    ],
)
def test_what_cannot_be_read_is_named(read, text, message):
    with pytest.raises(ValueError, match=message):
        read(text, ["a", "b"])


def test_decimal_settles_an_ambiguous_file(read):
    assert read("a;b\n1,234;2\n", decimal=",")["a"].item() == 1.234
    assert read("a;b\n1,234;2\n", decimal=".")["a"].item() == 1234


def test_a_single_column_keeps_its_decimal_commas_and_its_gaps(read):
    assert read("a\n1,5\n2,25\n\n")["a"].tolist() == [1.5, 2.25]
    with pytest.raises(ValueError, match="line 3: an empty row"):
        read("a\n1\n\n2\n")


def test_exact_case_wins(read):
    assert read("t,T\n1,2\n", ["T"])["T"].item() == 2


def test_another_encoding_is_named_or_given(read):
    with pytest.raises(ValueError, match="set encoding"):
        read("°C,b\n1,2\n", saved_as="cp1252")
    assert read("°C,b\n1,2\n", saved_as="utf-16", encoding="utf-16")["°C"].item() == 1


def test_chunks_keep_every_bit_and_line_number(read, monkeypatch):
    monkeypatch.setattr(delimited, "_CHUNK_CELLS", 14)
    values = np.r_[np.arange(20), np.random.default_rng(0).normal(size=30)].tolist()
    text = "a;b\n" + "".join(f"{value:.17g};1\n".replace(".", ",") for value in values)
    assert read(text)["a"].to_dict() == dict(enumerate(values, start=2))


def test_blanks_become_nan_only_when_asked_and_other_text_never(read):
    table = read("a,b\n1,\nNaN,2\nn/a,3\n", blanks=True)
    np.testing.assert_array_equal(table, [[1, np.nan], [np.nan, 2], [np.nan, 3]])
    with pytest.raises(ValueError, match="line 3: 'a' holds 'high'"):
        read("a,b\n,1\nhigh,2\n", blanks=True)


@pytest.mark.parametrize(
    ("text", "names"),
    [
        ("time,forecast,actual\n" + "2020-01-13 00:00:00,6037.7,\n" * 3, ["time", "forecast", "actual"]),
        ("Date;Load Forecast (MW)\n" + "2020-01-13 00:00:00;6037\n" * 3, ["Date", "Load Forecast (MW)"]),
        ("forecast actual\n" + "1,5 2,5\n" * 3, ["forecast", "actual"]),
    ],
)
def test_spaces_separate_only_where_nothing_else_does(text, names, tmp_path):
    (tmp_path / "a.csv").write_text(text)
    assert [csv.TextTable(tmp_path / "a.csv", hints).names for hints in ([], ["forecast"])] == [names] * 2
