"""Disturbances that are parameters of the model: logged, or recovered from logged states and inputs."""

from collections.abc import Mapping, Sequence

import casadi as ca
import numpy as np

from drmpc._shared.types import Array, Indices, Mask
from drmpc.fitting.sources.source import Reading, Source, Step
from drmpc.fitting.table import Table
from drmpc.modeling import Model
from drmpc.modeling.expressions.compiled import symbolic
from drmpc.modeling.expressions.tape import Program, Tape

_NEWTON_STEPS = 20
_CONVERGED = 1e-7  # Of a Newton step's effect, as a share of how far the states move in a step
_DEPENDENT = 1e-10  # The least eigenvalue of the products of the disturbances' effects, each of length 1
_MOST_UNSOLVED = 1e-4  # The share of the steps that may have no solution. A risk can be too low by as much.
_CHUNK_VALUES = 200_000  # Of the Jacobians of the steps that are solved at once
_PROBES = 200  # Steps at which the substeps are chosen
# What the disturbances may leave unexplained: this share of their own change's effect adds 1% to a variance,
_UNEXPLAINED = 0.1
_ROUND_OFF = 2e-3  # and this share of a state's movement is rounding, or the error of an integration.


class Parameters(Source):
    """The parameters `names`. Those that the log lacks solve x⁺ = step(x, u, p) by Gauss–Newton.

    Args:
        model: The user's own.
        names: The disturbances.
        nominal: The parameters' values where a log has no column, (np,).
        table: The fitted log, which tells which disturbances a running loop measures.
    """

    def __init__(self, model: Model, names: Sequence[str], nominal: Array, table: Table) -> None:
        self.model = model
        self.replaced = list(names)
        self._nominal = nominal
        self._entries = np.array(model.parameters.entries(names))
        self.labels = [model.parameters.labels[entry] for entry in self._entries]
        labels = model.parameters.labels
        logged = [name for name in names if all(label in table for label in labels[model.parameters[name]])]
        self.measured: Mapping[str, int] = model.states.widths() | {
            name: model.parameters.width(name) for name in logged
        }
        self._logged = model.parameters.entries(logged)
        self._recovered = np.array([entry for entry in self._entries if entry not in self._logged], int)
        self.needs_states = len(self._recovered) > 0
        self.description = "recovered from the states and inputs" if self.needs_states else "as logged"
        self._tape = _linearised_step(model, self._entries)
        # Each state's unit, in which the misfits of several states are weighed against each other
        self._movements = np.nan_to_num(_movements(table.stacked(model.states)), nan=1.0)

    def read(self, table: Table) -> Reading:
        model = self.model
        x = table.stacked(model.states)
        unknown = [entry for entry in self._entries if model.parameters.labels[entry] not in table]
        if not unknown:
            return Reading({label: table.columns[label] for label in self.labels}, x)

        lacking = ", ".join(model.parameters.labels[entry] for entry in unknown)
        table.require(
            [*model.states.labels, *model.inputs.labels],
            f"{lacking} is not logged, so it is recovered from all states and inputs. If only some are measured, "
            "name those in measure=",
        )
        p = table.stacked(model.parameters, self._nominal)
        points = np.concatenate([x, table.acting_inputs(model), p])[:, :-1]
        rows = np.flatnonzero(np.isfinite(points).all(axis=0) & np.isfinite(x[:, 1:]).all(axis=0))
        p[unknown] = np.nan
        misfits = np.full(x.shape, np.nan)
        effects = np.zeros((model.nx, len(unknown)))
        chunk = max(_CHUNK_VALUES // (model.nx * (1 + len(self._entries))), 1)
        for start in range(0, len(rows), chunk):
            part = rows[start : start + chunk]
            found, misfits[:, part], slopes = self._solve(points[:, part], x[:, part + 1], np.array(unknown))
            p[np.ix_(unknown, part)] = found
            effects += np.abs(slopes).sum(axis=0) / len(rows)
        if len(rows):
            _check_solved(np.isfinite(p[np.ix_(unknown, rows)]).all(axis=0), rows, lacking)
            self._check_explained(misfits[:, rows], effects @ _movements(p[unknown]), lacking)
        return Reading(dict(zip(self.labels, p[self._entries], strict=True)), x)

    def follow(self, step: Step, measured: Array) -> tuple[Array, Array]:
        x, logged = np.split(measured, [self.model.nx])
        p = step.p.copy()
        p[self._logged] = logged
        if self.needs_states:
            point = np.concatenate([step.x, step.u, p])[:, None]
            p[self._recovered] = self._solve(point, x[:, None], self._recovered)[0][:, 0]
        return p[self._entries], x

    def _solve(self, points: Array, ends: Array, unknown: Indices) -> tuple[Array, Array, Array]:
        """The `unknown` parameters (entry, n), the misfits (nx, n) and the slopes (n, nx, entry), in movements.

        The parameters are NaN for a step at which they are not determined.
        """
        model = self.model
        points = np.ascontiguousarray(points).copy()
        places = model.nx + model.nu + unknown
        columns = 1 + np.array([self._entries.tolist().index(entry) for entry in unknown])
        for _ in range(_NEWTON_STEPS):
            substeps = accurate_substeps(model, points)
            result = self._tape.evaluate(points, substeps).T.reshape(points.shape[1], model.nx, -1)
            misfits = (ends.T - result[:, :, 0]) / self._movements
            slopes = result[:, :, columns] / self._movements[:, None]
            change = _least_squares(slopes, misfits)
            points[places] += change.T
            effect = np.abs(slopes @ change[:, :, None]).max(axis=(1, 2))
            if not (effect > _CONVERGED).any():
                break
        return np.where(effect <= _CONVERGED, points[places], np.nan), misfits.T, np.nan_to_num(slopes)

    def _check_explained(self, misfits: Array, effects: Array, lacking: str) -> None:
        """Refuse states that move in ways that the disturbances cannot: no certificate would know of those."""
        sizes = np.sqrt(np.nanmean(misfits**2, axis=1))
        excess = sizes - _UNEXPLAINED * np.nan_to_num(effects) - _ROUND_OFF
        if excess.max() > 0:
            state = self.model.states.labels[excess.argmax()]
            raise ValueError(
                f"{lacking} cannot explain {sizes[excess.argmax()]:.1%} of how {state} moves in the log, and a "
                "certificate would leave that part out. Give that state a disturbance of its own, or, if the "
                f"readings are noisy or the model is rough, pass measure={list(self.model.states)}"
            )


def _check_solved(is_solved: Mask, rows: Indices, lacking: str) -> None:
    """Steps without a solution are often those with the largest disturbances, so they cannot pass as gaps."""
    if np.mean(~is_solved) > _MOST_UNSOLVED:
        raise ValueError(
            f"the states do not determine {lacking} in {np.mean(~is_solved):.1%} of the steps, first at row "
            f"{rows[is_solved.argmin()] + 1:,}. Each disturbance must move them within one step, in its own way, and "
            "not be hidden by a saturation. Log the disturbances, fit fewer, or fit the states' errors with measure="
        )


def accurate_substeps(model: Model, points: Array) -> int:
    """Twice the substeps that some of the `points` (x, u, p) need, since a log's series is a small difference."""
    if model.integrator is None:
        return 1
    probes = points[:, :: max(points.shape[1] // _PROBES, 1)]
    probes = probes[:, np.isfinite(probes).all(axis=0)]
    if not probes.size:
        return 1
    return 2 * model.substeps_for(*np.split(probes, [model.nx, model.nx + model.nu]))


def _movements(values: Array) -> Array:
    """The root mean square step of each of the (entry, step) `values`: 1 if it never moves, NaN if it is never seen."""
    squares = np.diff(values) ** 2
    is_seen = np.isfinite(squares)
    with np.errstate(invalid="ignore"):
        sizes = np.sqrt(np.where(is_seen, squares, 0.0).sum(axis=1) / is_seen.sum(axis=1))
    return np.where(sizes == 0, 1.0, sizes)


def _least_squares(slopes: Array, misfits: Array) -> Array:
    """For each step's (nx, entry) slopes, the change that fits best, or NaN if there is no single one."""
    with np.errstate(all="ignore"):
        lengths = np.linalg.norm(slopes, axis=1, keepdims=True)
        directions = (slopes / lengths).swapaxes(1, 2)
        normal = np.nan_to_num(directions @ directions.swapaxes(1, 2))
        is_new = np.append(True, (normal[1:] != normal[:-1]).any(axis=(1, 2)))  # A linear plant has only one.
        is_determined = (np.linalg.eigvalsh(normal[is_new])[:, 0] > _DEPENDENT)[np.cumsum(is_new) - 1]
        normal[~is_determined] = np.eye(slopes.shape[2])
        change = np.linalg.solve(normal, directions @ misfits[:, :, None])[:, :, 0] / lengths[:, 0]
    return np.where(is_determined[:, None], change, np.nan)


@symbolic
def _linearised_step(model: Model, entries: Indices) -> Tape:
    """(x, u, p) -> each next state, followed by its slopes by these entries of p."""
    program = Program()
    x, u, p, _ = model.symbols()
    following = model.dynamics.advance(program, x, u, p, model.dynamics.algebraic(program, x, u, p))
    slopes = program.jacobian(following, p[entries.tolist()])
    return Tape([x, u, p], ca.vec(ca.horzcat(following, slopes).T), program)
