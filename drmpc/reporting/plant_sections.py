"""The sections of a report that show the equations, units, costs and constraints."""

from collections.abc import Iterable

from drmpc.modeling.formulas import DIGITS, numeral
from drmpc.modeling.statement import Statement
from drmpc.reporting.section import Section
from drmpc.reporting.style import quoted
from drmpc.reporting.tables import BLANK, Table, table_of
from drmpc.results.study import StudyData

_TITLE = "Model and constraints"
_MOST_LINES = 200  # Of the equations, and of the constraints
_INCREMENTS = "A line with “+=” is worked out when a step begins, and added when it ends."
_BY_FUNCTION = (
    "A Python function stepped the plant, and the study cannot show it. These are the model's equations."
)


def plant_sections(study: StudyData) -> list[Section]:
    """The problem by which the runs were judged, and each controller's own where that reads differently."""
    judged = _grouped((name, run.statement) for name, run in study.items())
    if not judged:
        return [
            Section(_TITLE, items=["This study was stored without its equations. Run it again to show them."])
        ]
    sections = []
    for names, statement in judged:
        title = _TITLE if len(judged) == 1 else f"{_TITLE} of {quoted(names)}"
        opening = "The plant that was simulated, and what its runs were judged by."
        sections.append(
            statement_section(
                statement, title, _BY_FUNCTION if study[names[0]].has_function_plant else opening
            )
        )
    for names, statement in _grouped((name, run.planned_statement) for name, run in study.items()):
        lines = _differing_lines(statement, study[names[0]].statement)
        text = "Where its own problem differs from the one above: “+” is in its own, and “−” only above."
        sections.append(Section(f"What {quoted(names)} planned with", text, code="\n".join(lines)))
    return sections


def statement_section(statement: Statement, title: str = _TITLE, opening: str = "") -> Section:
    """One problem in full."""
    step = f"{numeral(statement['dt'])} {statement['time_unit']}".rstrip()
    held = "" if statement["is_discrete"] else ", over which inputs and parameters are held"
    has_units = statement["time_unit"] or any(quantity["unit"] for quantity in statement["quantities"])
    sentences = [
        opening,
        f"A step lasts {step}{held}. Constants are multiplied out, to {DIGITS} digits.",
        _INCREMENTS if any(" += " in line for line in statement["equations"]) else "",
        "Units are as the model states them." if has_units else "The model states no units.",
    ]
    code = "\n\n".join("\n".join(_first(block)) for block in _blocks(statement) if block)
    return Section(title, " ".join(filter(None, sentences)), tables=[_quantity_table(statement)], code=code)


def _grouped(statements: Iterable[tuple[str, Statement | None]]) -> list[tuple[list[str], Statement]]:
    """Each distinct statement, with the controllers that have it."""
    groups: dict[str, tuple[list[str], Statement]] = {}
    for name, statement in statements:
        if statement is not None:
            groups.setdefault(repr(statement), ([], statement))[0].append(name)
    return list(groups.values())


def _blocks(statement: Statement) -> list[list[str]]:
    constraints = [f"{row}: {formula}" for row, formula in statement["constraints"].items()]
    terms = [f"where {line}" for line in statement["terms"]]
    return [statement["equations"], statement["costs"], constraints, terms]


def _first(lines: list[str]) -> list[str]:
    rest = len(lines) - _MOST_LINES
    return lines if rest <= 0 else [*lines[:_MOST_LINES], f"and {rest:,} more"]


def _differing_lines(own: Statement, judged: Statement | None) -> list[str]:
    assert judged is not None
    own_lines = _all_lines(own)
    judged_lines = _all_lines(judged)
    added = [f"+ {line}" for line in own_lines if line not in judged_lines]
    removed = [f"− {line}" for line in judged_lines if line not in own_lines]
    return _first(added) + _first(removed)


def _all_lines(statement: Statement) -> dict[str, None]:
    remarks = [f"{one['name']}: {one['remark']}" for one in statement["quantities"] if one["remark"]]
    return dict.fromkeys([*remarks, *(line for block in _blocks(statement) for line in block)])


def _quantity_table(statement: Statement) -> Table:
    cells = [
        {
            "quantity": one["name"],
            "kind": one["kind"],
            "unit": one["unit"] or BLANK,
            "value": one["remark"] or BLANK,
        }
        for one in statement["quantities"]
    ]
    return table_of("Quantities", cells, labels=len(cells[0]))
