"""CasADi's scalar functions as formulas that a person can read, in the user's own names."""

from collections import Counter
from collections.abc import Iterable, Sequence
from enum import IntEnum
from typing import NamedTuple

import casadi as ca

DIGITS = 6  # Of a constant that was worked out
_TYPED_DIGITS = 10  # A constant with no more than these was typed, and keeps them all.
TOO_LONG = "(too long to show)"
_MOST_OPERATIONS = 3_000  # Of one function. Nobody reads more, and reading them would slow a short study.
_LONGEST_FORMULA = 800  # Characters
_LONGEST_REPEATED = 24  # A longer term that occurs twice gets a name.
_SUBSCRIPTS = str.maketrans("0123456789", "₀₁₂₃₄₅₆₇₈₉")


class _Binding(IntEnum):
    """How tightly an expression holds together. One that is looser than its place gets brackets."""

    LOGIC = 0
    COMPARISON = 1
    SUM = 2
    NEGATED = 3  # A product with a minus sign before it
    PRODUCT = 4
    POWER = 5
    ATOM = 6


class _Form(NamedTuple):
    """How an operation is written, how tightly it binds, and how tightly each of its operands must."""

    pattern: str
    binding: _Binding
    operands: tuple[_Binding, ...]


_LOGIC, _COMPARISON, _SUM, _NEGATED, _PRODUCT, _POWER, _ATOM = _Binding
_FORMS = {
    ca.OP_ADD: _Form("{} + {}", _SUM, (_SUM, _SUM)),
    ca.OP_SUB: _Form("{} - {}", _SUM, (_SUM, _PRODUCT)),
    ca.OP_NEG: _Form("-{}", _NEGATED, (_PRODUCT,)),
    ca.OP_MUL: _Form("{} * {}", _PRODUCT, (_PRODUCT, _PRODUCT)),
    ca.OP_DIV: _Form("{} / {}", _PRODUCT, (_PRODUCT, _POWER)),
    ca.OP_TWICE: _Form("2 * {}", _PRODUCT, (_PRODUCT,)),
    ca.OP_INV: _Form("1 / {}", _PRODUCT, (_POWER,)),
    ca.OP_SQ: _Form("{}^2", _POWER, (_ATOM,)),
    ca.OP_POW: _Form("{}^{}", _POWER, (_ATOM, _ATOM)),
    ca.OP_CONSTPOW: _Form("{}^{}", _POWER, (_ATOM, _ATOM)),
    ca.OP_LT: _Form("{} < {}", _COMPARISON, (_SUM, _SUM)),
    ca.OP_LE: _Form("{} <= {}", _COMPARISON, (_SUM, _SUM)),
    ca.OP_EQ: _Form("{} == {}", _COMPARISON, (_SUM, _SUM)),
    ca.OP_NE: _Form("{} != {}", _COMPARISON, (_SUM, _SUM)),
    ca.OP_NOT: _Form("not {}", _LOGIC, (_ATOM,)),
    ca.OP_AND: _Form("{} and {}", _LOGIC, (_COMPARISON, _COMPARISON)),
    ca.OP_OR: _Form("{} or {}", _LOGIC, (_COMPARISON, _COMPARISON)),
    ca.OP_IF_ELSE_ZERO: _Form("({1} if {0} else 0)", _ATOM, (_LOGIC, _LOGIC)),
}
# Any other operation is written as a function, under CasADi's name for it.
_FUNCTION_NAMES = {code: name[3:].lower() for name, code in vars(ca).items() if name.startswith("OP_")} | {
    ca.OP_FABS: "abs",
    ca.OP_FMIN: "min",
    ca.OP_FMAX: "max",
}


class Term(NamedTuple):
    """One operation on earlier terms.

    Attributes:
        operation: CasADi's code for it.
        operands: The numbers of those terms.
        label: The name of a quantity or of a called function, or a constant with all its digits.
        result: Which result of a call it is, if there are several.
    """

    operation: int
    operands: tuple[int, ...] = ()
    label: str = ""
    result: int | None = None


class _Written(NamedTuple):
    """A term as text, with the named terms that this text refers to."""

    text: str
    binding: _Binding
    needs: frozenset[int] = frozenset()


class Formulas:
    """Collects the terms of several functions. Equal terms get the same number, so outputs are recognised anywhere.

    Attributes:
        terms: By number. Each comes after its operands.
    """

    def __init__(self) -> None:
        self.terms: list[Term] = []
        self._numbers: dict[Term, int] = {}
        self._unread = self._number(Term(ca.OP_INPUT, label=TOO_LONG))

    def _number(self, term: Term) -> int:
        if term not in self._numbers:
            self._numbers[term] = len(self.terms)
            self.terms.append(term)
        return self._numbers[term]

    def constant(self, value: float) -> int:
        """The number of the term that is this constant."""
        return self._number(Term(ca.OP_CONST, label=repr(value + 0.0)))  # Adding 0 takes the sign off -0.

    def read(self, function: ca.Function, labels: Sequence[Sequence[str]]) -> list[int]:
        """The term of each entry of an SX function's one dense result.

        Args:
            function: The function.
            labels: For each of its arguments, the names of the entries.
        """
        results = [self._unread] * function.numel_out(0)
        if function.n_instructions() > _MOST_OPERATIONS:
            return results
        registers: dict[int, int] = {}
        nodes = function.instructions_sx()
        for index in range(function.n_instructions()):
            operation = function.instruction_id(index)
            reads = function.instruction_input(index)
            writes = function.instruction_output(index)
            if operation == ca.OP_CONST:
                registers[writes[0]] = self.constant(function.instruction_constant(index))
            elif operation == ca.OP_INPUT:
                registers[writes[0]] = self._number(Term(operation, label=labels[reads[0]][reads[1]]))
            elif operation == ca.OP_OUTPUT:
                results[writes[1]] = registers[reads[0]]
            else:
                operands = tuple(registers[register] for register in reads)
                name = nodes[index].which_function().name() if operation == ca.OP_CALL else ""
                for result, register in enumerate(writes):
                    term = Term(operation, operands, name, result if len(writes) > 1 else None)
                    registers[register] = self._number(term)
        return results


class Writer:
    """Writes some terms of `formulas`.

    Args:
        formulas: The terms.
        shown: Those that will be written. A long term that they hold twice gets a name, such as s₁.
        names: The terms that have a name of the user's.
    """

    def __init__(self, formulas: Formulas, shown: Iterable[int], names: dict[int, str]) -> None:
        terms = formulas.terms
        uses = Counter(shown)
        for number in reversed(range(len(terms))):
            if number in uses:
                uses.update(terms[number].operands)
        self._spelt: dict[int, _Written] = {}
        self._cited: dict[int, _Written] = {}
        self._shared: dict[int, str] = {}
        self._needed: set[int] = set()
        for number in sorted(uses):
            term = terms[number]
            written = _spelt(term, [self._cited[operand] for operand in term.operands])
            self._spelt[number] = written
            if term.operands and number in names:
                written = _Written(names[number], _ATOM)
            elif term.operands and uses[number] > 1 and len(written.text) > _LONGEST_REPEATED:
                self._shared[number] = f"s{len(self._shared) + 1}".translate(_SUBSCRIPTS)
                written = _Written(self._shared[number], _ATOM, written.needs | {number})
            self._cited[number] = written

    def cite(self, number: int) -> str:
        """A term by its name, or in full if it has none."""
        return self._shown(self._cited[number])

    def spell(self, number: int) -> str:
        """A term in full, to define its name."""
        return self._shown(self._spelt[number])

    def _shown(self, written: _Written) -> str:
        self._needed |= written.needs
        return written.text

    def definitions(self) -> list[str]:
        """One line for each repeated term that was cited so far."""
        return [f"{self._shared[number]} = {self._spelt[number].text}" for number in sorted(self._needed)]


def numeral(value: float) -> str:
    """A constant as it stands in a formula."""
    short = f"{value:.{DIGITS}g}"
    typed = f"{value:.{_TYPED_DIGITS}g}"
    return typed if float(short) != value == float(typed) else short


def _spelt(term: Term, operands: Sequence[_Written]) -> _Written:
    if term.operation == ca.OP_INPUT:
        return _Written(term.label, _ATOM)
    if term.operation == ca.OP_CONST:
        value = float(term.label)
        return _Written(numeral(value), _NEGATED if value < 0 else _ATOM)
    written = _operation(term, operands)
    if len(written.text) > _LONGEST_FORMULA or any(operand.text == TOO_LONG for operand in operands):
        return _Written(TOO_LONG, _ATOM)
    return written._replace(needs=frozenset().union(*(operand.needs for operand in operands)))


def _operation(term: Term, operands: Sequence[_Written]) -> _Written:
    form = _FORMS.get(term.operation)
    if form is None:
        arguments = ", ".join(operand.text for operand in operands)
        entry = "" if term.result is None else f"[{term.result}]"
        return _Written(f"{term.label or _FUNCTION_NAMES[term.operation]}({arguments}){entry}", _ATOM)
    first = operands[0]
    last = operands[-1]
    if term.operation in (ca.OP_MUL, ca.OP_DIV) and first.binding == _NEGATED:  # -a * b, and not (-a) * b
        return _Written(form.pattern.format(first.text, _bracketed(last, form.operands[1])), _NEGATED)
    if term.operation in (ca.OP_ADD, ca.OP_SUB) and last.binding == _NEGATED:  # a - b, and not a + -b
        sign = "-" if term.operation == ca.OP_ADD else "+"
        return _Written(f"{_bracketed(first, _SUM)} {sign} {last.text.removeprefix('-')}", _SUM)
    return _Written(form.pattern.format(*map(_bracketed, operands, form.operands)), form.binding)


def _bracketed(operand: _Written, least: _Binding) -> str:
    return operand.text if operand.binding >= least else f"({operand.text})"
