"""A log as a plant exports it gives the series that was written, or an error that names the option."""

import gzip

import numpy as np
import pandas as pd
import pytest
from scipy import io as matlab

import drmpc as dr
from drmpc.io import delimited, limits, workbooks

RNG = np.random.default_rng(0)
TIMES = pd.date_range("2024-01-10", periods=60, freq="h", name="time", unit="us")
CLEAN = pd.DataFrame({"T": RNG.normal(135, 1, 60), "flow": RNG.normal(1500, 900, 60)}, TIMES).round(2)
TABLE = CLEAN.reset_index()
TEXT = CLEAN.to_csv()
TAGS = TABLE.melt("time", var_name="TagName").sort_values("time")


def read(source, **options):
    """Also checks that reading the result again changes nothing."""
    log = dr.read_log(source, **options)
    for again in (dr.read_log(log), dr.read_log(log, **options)):
        pd.testing.assert_frame_equal(again, log, check_exact=True)
        assert again.attrs == log.attrs
    return log


def notes(log):
    return " ".join(log.attrs["notes"])


def assert_same(log, expected):
    pd.testing.assert_frame_equal(log, expected, check_freq=False, check_names=False, check_exact=True)


def csv(frame, **options):
    return frame.to_csv(index=False, **options)


def dated(pattern):
    return csv(TABLE, date_format=pattern)


def with_row(line, text):
    lines = TEXT.splitlines()
    return "\n".join([*lines[: line - 1], text, *lines[line - 1 :]])


@pytest.fixture
def save(tmp_path):
    def save(text):
        (tmp_path / "log.csv").write_text(text, encoding="utf-8")
        return tmp_path / "log.csv"

    return save


TEXTS = {
    "clean": TEXT,
    "german": csv(TABLE, sep=";", decimal=",", date_format="%d.%m.%Y %H:%M"),
    "details and units": "Site,North\nExported,2024-02-01\n\n" + with_row(2, ",°C,m3/h"),
    "no units": with_row(2, ",-,-"),
    "logger": "TOA5,North,CR1000,v2\n" + with_row(2, "TS,degC,l/s\n,Smp,Avg"),
    "groups": ",Reactor,Reactor\n" + TEXT,
    "comments": "# " + with_row(9, "# restart") + "\nEnd of export",
    "total": with_row(62, "Total,8100,90000"),
    "exports that overlap": csv(TABLE[:40]) + csv(TABLE[30:]),
    "newest first": csv(TABLE[::-1]),
    "PI": dated("%d-%b-%y %H:%M:%S"),
    "US": dated("%m/%d/%Y %I:%M:%S %p"),
    "day first": dated("%d/%m/%y %H:%M"),
    "short year first": dated("%y/%m/%d %H:%M"),
    "in words": dated("%a, %B %d, %Y %H:%M"),
    "digits": dated("%Y%m%d%H%M"),
    "hours only": dated("%Y-%m-%dT%H"),
    "no time at midnight": dated("%d.%m.%Y %H:%M").replace(" 00:00", ""),
    "24:00": TEXT.replace("2024-01-11 00:00:00", "2024-01-10 24:00:00"),
    "date and time apart": csv(TABLE.assign(time=TIMES.time, Date=TIMES.date)),
    "date and hour": csv(TABLE.assign(time=TIMES.date, hour=TIMES.hour)),
    "parts": csv(CLEAN.assign(Year=2024, Month=1, Day=TIMES.day, Hour=TIMES.hour)),
    "serial": csv(TABLE.assign(time=(45301 + np.arange(60) / 24).round(8))),
    "tags": csv(TAGS),
    "a tag of text": csv(TAGS) + "2024-01-10 00:17:00,batch,A12",
    "tags in turn": csv(TAGS.sort_values(["TagName", "time"]).assign(Quality=192)),
}


@pytest.mark.parametrize("text", TEXTS.values(), ids=TEXTS)
def test_text_files(text, save):
    assert_same(dr.read_log(save(text), columns=["T", "flow"]), CLEAN)
    assert_same(read(save(text))[["T", "flow"]], CLEAN)


def workbook(path, **sheets):
    with pd.ExcelWriter(path) as writer:
        for name, frame in sheets.items():
            frame.to_excel(writer, sheet_name=name, startrow=2, index=False)


CELLS = TABLE.assign(time=TIMES.strftime("%d-%b-%Y %H:%M:%S")).T.reset_index().T.to_numpy()
FILES = {
    "log.xlsx": lambda path: workbook(path, About=pd.DataFrame({"Site": ["North"]}), Data=TABLE),
    "log.parquet": CLEAN.to_parquet,
    "log.feather": TABLE.to_feather,
    "log.csv.GZ": lambda path: path.write_bytes(gzip.compress(TEXT.encode())),
    "log.zip": CLEAN.to_csv,
    "log.npz": lambda path: np.savez(path, **TABLE, gain=np.eye(2)),
    "cells.mat": lambda path: matlab.savemat(path, {"C": CELLS}),
}


@pytest.mark.parametrize("name", FILES)
def test_other_files(name, tmp_path):
    FILES[name](tmp_path / name)
    assert_same(read(tmp_path / name), CLEAN)
    assert_same(dr.read_log(tmp_path / name, columns=["FLOW"]), CLEAN[["flow"]].rename(columns=str.upper))


def test_sheets_in_doubt_need_a_name(tmp_path):
    workbook(tmp_path / "log.xlsx", January=TABLE[:30], February=TABLE[30:])
    with pytest.raises(ValueError, match="'January', 'February'; set sheet"):
        dr.read_log(tmp_path / "log.xlsx")
    assert_same(read(tmp_path / "log.xlsx", sheet="february"), CLEAN[30:])


@pytest.mark.parametrize(("delimiter", "header"), [(" ", "t x"), (",", "t,x"), (" ", "t, x"), (",", "t x")])
def test_the_header_of_savetxt(delimiter, header, tmp_path):
    np.savetxt(tmp_path / "log.txt", [[0, 1.5], [0.1, 2], [0.3, 4]], delimiter=delimiter, header=header)
    assert_same(read(tmp_path / "log.txt"), pd.DataFrame({"x": [1.5, 2, np.nan, 4]}, [0, 0.1, 0.2, 0.3]))


@pytest.mark.parametrize(
    "cell", ["Bad", "-", "I/O Timeout", "#DIV/0!", "[-11059] No Good Data", "Sensor fault", -9999, 9.9e37]
)
@pytest.mark.parametrize("rows", [[0], list(range(5, 30))])
def test_words_and_sentinels_are_gaps(cell, rows, save):
    table = TABLE.astype({"T": object})
    table.loc[rows, "T"] = cell
    log = read(save(csv(table)))
    assert_same(log, CLEAN.assign(T=CLEAN["T"].mask(TABLE.index.isin(rows))))
    assert f"are gaps: {len(rows)}, such as on line {rows[0] + 2}: 'T' holds" in notes(log)


def test_a_number_among_the_readings_is_no_sentinel_unless_it_is_frequent():
    power = np.random.default_rng(0).integers(-12_000, 12_000, 500).astype(float)
    power[:2] = [9999, -9999]
    assert not read({"P": power})["P"].hasnans
    power[100:200] = -9999
    assert read({"P": power})["P"].isna().sum() == 101
    assert not read({"P": power}, sentinels=[])["P"].hasnans
    assert read({"P": [1, -1, 2]}, sentinels=[-1])["P"].isna().tolist() == [False, True, False]


def test_a_record_with_a_usual_name_is_no_header(save):
    assert read(save("x,source\n1.5,sensor\n2.5,sensor\n"))["x"].tolist() == [1.5, 2.5]


def test_switches_are_numbers():
    log = read({"pump": ["On", "Bad", "OFF"], "valve": [True, False, True], "note": ["a", "b", "c"]})
    assert_same(log, pd.DataFrame({"pump": [1, np.nan, 0], "valve": [1.0, 0, 1]}))
    assert "not read: 'note'" in notes(log)


@pytest.mark.parametrize(
    ("header", "flags", "options", "gaps"),
    [
        ("T_quality", ("Good", "Uncertain"), {}, ["T"]),
        ("T.Status", (192, 24), {}, ["T"]),
        ("Quality", ("Good", "Sensor failure"), {}, ["T", "flow"]),
        ("QC flow", (0, 2), {"good": [0]}, ["flow"]),
        ("status", ("ok", "alarm"), {}, []),
        ("status", (0, 1), {}, []),
        ("flow_status", ("running", "stopped"), {}, []),
        ("quality", (0.95, 0.9), {}, []),
    ],
)
def test_quality_columns(header, flags, options, gaps, save):
    table = TABLE.assign(**{header: [flags[row == 7] for row in range(60)]})
    expected = CLEAN.copy()
    expected.loc[TIMES[7], gaps] = np.nan
    for source in (table, save(csv(table))):
        assert_same(read(source, columns=["T", "flow"], **options), expected)
        assert_same(read(source, **options)[["T", "flow"]], expected)


def test_a_quality_column_after_each_value(save):
    log = read(save("time,a,Quality,b,Quality\n0,1,192,2,0\n1,3,0,4,192\n"))
    assert_same(log, pd.DataFrame({"a": [1, np.nan], "b": [np.nan, 4]}, [0.0, 1.0]))


def test_a_matrix_has_a_column_for_each_entry():
    log = read({"w": [[1, 2], [3, 4], [5, 6]], "t": [0, 1, 2], "gain": np.eye(2)})
    assert log.to_dict("list") == {"w[0]": [1, 3, 5], "w[1]": [2, 4, 6]}


KEPT = TABLE.drop(index=range(10, 40))
OUTAGES = {
    "column": KEPT,
    "index": KEPT.set_index("time").rename_axis(None),
    "series": {"T": KEPT.set_index("time")["T"]},
    "dropped rows": KEPT[["T"]],
    "odd name": {"T": KEPT["T"].to_numpy(), "sim_time": KEPT.index / 10},
}


@pytest.mark.parametrize("source", OUTAGES.values(), ids=OUTAGES)
def test_an_outage_is_a_gap(source):
    log = read(source)
    assert log["T"].isna().tolist() == [10 <= row < 40 for row in range(60)]
    assert "Steps with no row are gaps: 30." in notes(log)


@pytest.mark.parametrize(
    ("text", "options", "message"),
    [
        (
            csv(TABLE[:5], date_format="%d/%m/%Y %H:%M"),
            {},
            "line 2: .* day in '10/01/2024 00:00'; set dayfirst",
        ),
        ("date,T\n01/01/2024,1\n02/01/2024,2\n03/01/2024,3\n", {}, "set dayfirst"),
        (with_row(5, "noon,135,1"), {}, "line 5: .* holds 'noon'"),
        (with_row(5, ",135,1"), {}, "line 5: 'time' has no value"),
        (with_row(5, "2024-01-10 00:00+01:00,135,1"), {}, "line 5: .* all of one form"),
        (with_row(5, "2024-01-10 00:00,135,1"), {}, "2024-01-10 00:00:00 twice, with different values"),
        (with_row(5, "2024-01-09 00:00,(135),1"), {}, r"line 5: 'T' holds '\(135\)'"),
        (csv(TABLE.assign(T_flag=TABLE.index % 2)), {}, "which of '0', '1' is good; set good"),
        (csv(TABLE.assign(time2=TIMES[::-1])), {}, "set time to one"),
        ("t,x\n0,1\n1,1\n2,1\n1e9,1\n", {}, "limit of 50,000,000 .* ends at time 1000000000"),
        ("t,x\n0,1\n1,1\n", {"interval": "1s"}, "interval must be one"),
        (csv(TAGS), {"columns": ["flw"]}, "among its tags: .* Did you mean 'flow'"),
        ("T,note\n1,a\n", {"columns": ["note"]}, "holds 'a', which is no number"),
        (TEXT, {"timezone": "Berlin"}, "timezone must be"),
        (TEXT, {"sheet": "a"}, "for workbooks"),
        (TEXT, {"good": [0]}, "quality column"),
    ],
)
def test_what_is_in_doubt_is_refused(text, options, message, save):
    with pytest.raises(ValueError, match=message):
        dr.read_log(save(text), **options)


def test_options_settle_the_times(save):
    one_day = save(csv(TABLE[:5], date_format="%d/%m/%Y %H:%M"))
    assert_same(read(one_day, dayfirst=True), CLEAN[:5])
    assert read(one_day, dayfirst=False).index[0] == pd.Timestamp("2024-10-01")
    assert_same(read(save(dated("%j of %Y, %Hh")), time="time", time_format="%j of %Y, %Hh"), CLEAN)
    assert_same(read(TABLE.assign(time=TIMES.asi8 // 10**6), time_format="unix"), CLEAN.tz_localize("UTC"))
    assert_same(read(TABLE[::-1], time=False, columns=["T"]), TABLE[["T"]][::-1].reset_index(drop=True))


def test_times_of_day_run_past_midnight():
    log = read({"clock": ["23:59:58", "23:59:59", "00:00:01"], "x": [1, 2, 3]})
    assert_same(log, pd.DataFrame({"x": [1, 2, np.nan, 3]}, 86398.0 + np.arange(4)))


def test_files_past_a_limit_are_refused(tmp_path, monkeypatch):
    for name in ("log.csv.GZ", "log.parquet", "log.xlsx"):
        FILES[name](tmp_path / name)
    monkeypatch.setattr(workbooks, "_MAX_CELLS", 100)
    with pytest.raises(ValueError, match="reaches to C63"):
        dr.read_log(tmp_path / "log.xlsx")
    monkeypatch.setattr(delimited, "MAX_UNPACKED_TEXT", 100)
    monkeypatch.setattr(workbooks, "MAX_UNPACKED_WORKBOOK", 100)
    monkeypatch.setattr(limits, "MAX_VALUES", 100)
    for name in ("log.csv.GZ", "log.parquet", "log.xlsx"):
        with pytest.raises(ValueError, match="limit of 100"):
            dr.read_log(tmp_path / name)


def test_a_tag_in_another_spelling_is_named_and_not_mixed_in():
    log = dr.read_log(
        {"time": [0, 1, 2], "tag": ["T", "t", "T"], "value": [135, 7, 136]}, columns=["T"], interval=1
    )
    np.testing.assert_array_equal(log["T"], [135, np.nan, 136])
    assert any("not read: 't'" in note for note in log.attrs["notes"])


@pytest.mark.parametrize(
    "names", [["10TIC101", "20-FIC-02"], ["TIC-10-01", "10SEP101"], ["Tank 1.25", "2MARK10"]]
)
def test_tags_that_are_shaped_like_dates_are_names(tmp_path, names):
    expected = CLEAN.set_axis(names, axis=1)
    header, rows = expected.to_csv().split("\n", 1)
    path = tmp_path / "log.csv"
    path.write_text(f"{header}\n,degC,kg/h\n{rows}", encoding="utf-8")
    assert_same(read(path), expected)
    assert_same(read(expected.reset_index().melt("time", var_name="Tag")), expected)


def test_a_date_with_a_foreign_month_is_refused_and_not_passed_over():
    with pytest.raises(ValueError, match="31-Okt-24"):
        dr.read_log({"Date": ["31-Okt-24"] * 2, "Time": ["08:00", "09:00"], "T": [1.5, 2.5]})
