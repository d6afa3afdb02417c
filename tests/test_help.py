"""`help()` explains every argument and field of every public name, and its examples run."""

import dataclasses
import doctest
import inspect
import re

import numpy as np
import pytest
from scipy import stats

import drmpc as dr
from drmpc import reporting

PUBLIC = {name: getattr(package, name) for package in (dr, reporting) for name in package.__all__}
MAIN = [
    "CertifiedMPC",
    "ControlProblem",
    "MMDBall",
    "Plan",
    "ScenarioMPC",
    "TubeMPC",
    "Uncertainty",
    "audit",
    "certify",
    "certify_log",
    "from_policy",
    "simulate",
    "worst_case_probability",
]


def members(owner):
    """The public methods and properties of a class that are written in drmpc."""
    if not inspect.isclass(owner):
        return {}
    ours = [base for base in owner.__mro__ if base.__module__.startswith("drmpc")]
    found = {
        name: getattr(owner, name, None) for base in ours for name in vars(base) if not name.startswith("_")
    }
    return {name: one for name, one in found.items() if inspect.isroutine(one) or isinstance(one, property)}


def arguments(subject):
    if dataclasses.is_dataclass(subject):
        return [field.name for field in dataclasses.fields(subject) if not field.name.startswith("_")]
    if inspect.isclass(subject) and hasattr(subject, "_fields"):
        return subject._fields
    function = subject.__init__ if inspect.isclass(subject) else subject
    if not getattr(function, "__module__", "").startswith("drmpc"):
        return []
    return [name for name in inspect.signature(function).parameters if name not in ("self", "cls")]


def unexplained(subject):
    text = inspect.getdoc(subject)
    if not text:
        return ["everything"]
    return [name for name in arguments(subject) if not re.search(rf"^\s+\**{name}:", text, re.MULTILINE)]


@pytest.mark.parametrize("name", PUBLIC)
def test_help_explains_each_argument_and_field(name):
    subjects = {name: PUBLIC[name], **members(PUBLIC[name])}
    assert {label: missing for label, one in subjects.items() if (missing := unexplained(one))} == {}


def test_the_main_names_have_an_example():
    assert [name for name in MAIN if ">>>" not in PUBLIC[name].__doc__] == []


@pytest.mark.parametrize("name", PUBLIC)
def test_the_examples_run(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    runner = doctest.DocTestRunner(optionflags=doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE)
    for example in doctest.DocTestFinder().find(
        PUBLIC[name], name, globs={"dr": dr, "np": np, "stats": stats}
    ):
        runner.run(example)
    assert runner.failures == 0
