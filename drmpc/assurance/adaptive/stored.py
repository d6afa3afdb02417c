"""The stored form of an account: JSON, with the part of its plan that the next step needs."""

import json
from collections.abc import Mapping
from typing import Any, TypeVar

import numpy as np

from drmpc._shared.checks import count, finite_array, number
from drmpc._shared.frozen import FrozenDict
from drmpc._shared.types import Array, Json
from drmpc.assurance.adaptive.errors import WINDOW, no_errors
from drmpc.control import Plan, clock
from drmpc.control.account import MOST_CREDIT, Account, ErrorHistory, Prediction, RowAccount
from drmpc.modeling import ControlProblem
from drmpc.modeling.read_only import read_only

FORMAT = "drmpc-account"
VERSION = 1  # It also fixes the grid of an error history's tail.

Fields = Mapping[str, Any]  # A JSON object that is still to be checked
Record = TypeVar("Record", RowAccount, ErrorHistory)


def to_json(plan: Plan, account: Account) -> str:
    """Floats keep every digit, so that what is restored gives the same back-offs."""
    _, applied = clock(plan.problem, plan)
    document = {
        "format": FORMAT,
        "version": VERSION,
        "labels": _labels(plan.problem),
        "step": plan.step,
        "x": plan.x,
        "last_input": plan.last_input,
        "in_transit": plan.in_transit,
        "applied_input": applied,
        "parameters": plan.parameters,
        "account": {
            "step": account.step,
            "planned_input": account.planned_input,
            "skipped": account.skipped,
            "rows": {name: row._asdict() | {"errors": row.errors._asdict()} for name, row in account.items()},
        },
    }
    return json.dumps(document, default=lambda array: array.tolist(), allow_nan=False)


def from_json(problem: ControlProblem, text: str | bytes) -> Plan:
    """A plan that stands in for the stored one as `previous`."""
    if not isinstance(text, str | bytes):
        raise TypeError(f"text must be the JSON that save returned, got {type(text).__name__}")
    try:
        document = json.loads(text)
        is_account = document["format"] == FORMAT
        version = count("version", document["version"])
        labels = document["labels"] if version <= VERSION else None
    except (ValueError, KeyError, TypeError):
        is_account = False
    if not is_account:
        raise ValueError("text is no account that AdaptiveMPC.save wrote, or it is cut short")
    if version > VERSION:
        raise ValueError(
            f"the account has format version {version}; upgrade drmpc, which reads up to {VERSION}"
        )
    if labels != _labels(problem):
        raise ValueError(f"the account is for a model with {labels}, but this one has {_labels(problem)}")
    try:
        return _read_plan(problem, document)
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise ValueError(f"the account is damaged: {error}") from error


def _labels(problem: ControlProblem) -> dict[str, Json]:
    model = problem.model
    layouts = (model.states, model.inputs, model.parameters)
    return {layout.kind: list(layout.labels) for layout in layouts} | {"delay": dict(model.delay)}


def _read_plan(problem: ControlProblem, document: Fields) -> Plan:
    model = problem.model
    applied = _array(document, "applied_input", model.nu)
    known = finite_array("parameters", document["parameters"])
    if known.ndim != 2 or not len(known) or known.shape[1] != model.np:
        raise ValueError(f"parameters has shape {known.shape}")
    return Plan.create(
        problem,
        document["x"],
        np.tile(applied, (problem.horizon, 1)),
        known=known.take(
            np.arange(problem.horizon + 1), axis=0, mode="clip"
        ),  # The horizon may have changed.
        step=count("step", document["step"], least=0),
        last_input=_array(document, "last_input", model.nu),
        in_transit=_array(document, "in_transit", model.dead_time.size),
        account=_read_account(document["account"], model.nu),
    )


def _read_account(fields: Fields, nu: int) -> Account:
    step = None if fields["step"] is None else count("step", fields["step"], least=0)
    awaited = int(step is not None)  # Besides those of the lag, the prediction of the plan itself
    return Account(
        FrozenDict({name: _read_row(row, awaited) for name, row in fields["rows"].items()}),
        step,
        None if fields["planned_input"] is None else read_only(_array(fields, "planned_input", nu)),
        count("skipped", fields["skipped"], least=0),
    )


def _read_row(fields: Fields, awaited: int) -> RowAccount:
    lag = count("lag", fields["lag"], least=0)
    pending = tuple(None if stored is None else _read_prediction(*stored) for stored in fields["pending"])
    if len(pending) != lag + awaited:
        raise ValueError(f"pending has {len(pending)} predictions")
    row = RowAccount(number("max_risk", fields["max_risk"]), lag, _read_errors(fields["errors"]), pending)
    row = _with_scalars(row, fields)
    number("debt", row.debt, least=-MOST_CREDIT)
    return row


def _read_prediction(margin: object, backoff: object, in_alarm: object) -> Prediction:
    return Prediction(number("margin", margin), number("backoff", backoff, least=0), bool(in_alarm))


def _read_errors(fields: Fields) -> ErrorHistory:
    recent = _array(fields, "recent", min(len(fields["recent"]), WINDOW))
    tail = _array(fields, "tail", len(no_errors().tail))
    return _with_scalars(ErrorHistory(read_only(recent), read_only(tail)), fields)


def _with_scalars(record: Record, fields: Fields) -> Record:
    """`record` with the stored values of its fields that have defaults. Those are counts or finite numbers."""
    values: dict[str, Any] = {}
    for name, default in record._field_defaults.items():
        is_count = isinstance(default, int)
        values[name] = count(name, fields[name], least=0) if is_count else number(name, fields[name])
    return record._replace(**values)


def _array(fields: Fields, name: str, size: int) -> Array:
    array = finite_array(name, fields[name])
    if array.shape != (size,):
        raise ValueError(f"{name} must have {size} entries, got shape {array.shape}")
    return array
