"""The benchmarks' entry points. Nothing here judges a time."""

import inspect

import pytest

import drmpc as dr
from benchmarks import __main__ as everything
from benchmarks import scaling, scaling_cases, scaling_plants


def test_a_benchmark_without_its_outside_input_is_skipped(capsys, monkeypatch):
    monkeypatch.delenv("DRMPC_BPAT", raising=False)
    assert everything.main(["--list"]) == 0
    lines = capsys.readouterr().out.splitlines()
    assert {"## adversary", "## scaling", "## battery: skipped, since it needs --bpat"} <= set(lines)
    assert "## plants" not in lines


def test_a_failure_is_reported_and_the_rest_still_run(capfd, monkeypatch):
    monkeypatch.setattr(
        everything, "runnable", lambda: {name: f"benchmarks.{name}" for name in ("missing", "scaling_plants")}
    )
    assert everything.main([]) == 1
    lines = capfd.readouterr().out.splitlines()
    assert "## scaling_plants" in lines
    assert lines[-1] == "Failed: missing"


def test_an_unknown_name_is_refused(capsys):
    with pytest.raises(SystemExit):
        everything.main(["scalling"])
    assert "no benchmark scalling" in capsys.readouterr().err


def test_every_public_function_has_a_scaling_case():
    source = inspect.getsource(scaling_cases) + inspect.getsource(scaling_plants)
    functions = [name for name in dr.__all__ if inspect.isfunction(getattr(dr, name))]
    assert [name for name in functions if f"dr.{name}" not in source] == []


def test_a_case_that_never_ends_is_stopped():
    assert scaling.in_new_process(1, sum, range(10**15)) == "over 1 s"
