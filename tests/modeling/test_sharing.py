"""Models, problems and draws cannot be edited, and threads can share them."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from threading import Barrier

import casadi as ca
import cloudpickle
import numpy as np
import pytest
from numpy.testing import assert_array_equal
from scipy import stats

import drmpc as dr
from drmpc.modeling import Draws, Policy, Rollout
from drmpc.modeling.expressions.native import scan
from drmpc.modeling.expressions.symbols import SYMBOLIC_LOCK
from tests.modeling.engines import in_casadi

THREADS = 4
TABLE = ca.interpolant("ramp", "linear", [[-9, 0, 9]], [-9, 0, 18])
NOISE = dr.Uncertainty(per_step={"w": stats.norm(0, 0.1)}, constant={"a": np.linspace(0.5, 1, 50)})


def make_problem(through=ca.sin, **options):
    model = dr.Model.continuous(
        lambda v: {"x": -v.a * through(v.x) + v.u + v.w},
        states=["x"],
        inputs=["u"],
        parameters={"a": 1, "w": 0, "top": 1},
        dt=0.2,
    )
    defaults = {
        "stage_cost": lambda v: v.x**2,
        "constraints": {"wall": lambda v: v.x <= v.top},
        "input_bounds": {"u": (-1, 1)},
    }
    return dr.ControlProblem(model, 3, **defaults | options)


def in_threads(function):
    """What `function(index)` gives in threads that start together."""
    barrier = Barrier(THREADS)

    def run(index):
        barrier.wait()
        return function(index)

    with ThreadPoolExecutor(THREADS) as pool:
        return list(pool.map(run, range(THREADS)))


def test_no_setting_can_be_replaced_or_edited_in_place():
    problem = make_problem(profiles={"top": [1, 2]})
    draws = NOISE.draw(problem.model, 5, 3, 0)
    for owner in (problem, problem.model, problem.model.resampled(1), NOISE, draws, draws.select([0])):
        public = {name: value for name, value in vars(owner).items() if not name.startswith("_")}
        assert public
        for name, value in public.items():
            with pytest.raises(AttributeError):
                setattr(owner, name, value)
            assert_cannot_be_edited(value)
    with pytest.raises(AttributeError, match=r"replace\(horizon="):
        problem.horizon = 5


def assert_cannot_be_edited(value):
    assert not isinstance(value, list | set)
    if isinstance(value, np.ndarray):
        assert not value.flags.writeable
    if isinstance(value, dict):
        with pytest.raises(TypeError):
            value["new"] = 1
        for entry in value.values():
            assert_cannot_be_edited(entry)


def test_a_later_edit_of_an_argument_reaches_no_copy():
    top = np.array([1.0, 2.0])
    bounds = [-1, 1]
    upper = np.array([3.0])
    limit = dr.Constraint(lambda v: v.x, upper=upper)
    problem = make_problem(profiles={"top": top}, input_bounds={"u": bounds}, constraints={"limit": limit})
    top[:] = upper[:] = bounds[1] = 7
    copy = problem.replace(horizon=1)
    assert copy.parameters_at(0)[:, 2].tolist() == [1, 2]
    assert copy.input_upper.tolist() == [1]
    assert copy.limits["limit"] == ("x", "upper", 3)


def test_draws_leave_the_callers_arrays_writable():
    values = np.zeros((1, 2))
    Draws(values, values[:0], values[None, :0])
    rows = np.arange(2)
    NOISE.draw(make_problem().model, 2, 1, 0, rows={"scenario": rows})
    assert values.flags.writeable and rows.flags.writeable


def test_the_scan_is_compiled_for_one_set_of_types():
    problem = make_problem()
    plan = dr.Plan.create(problem, [0.5], [0, 0, 0])
    assert np.isfinite(plan.rollout(NOISE.draw(problem.model, 5, 3, 0)).costs).all()
    assert len(scan.run.signatures) == 1


def test_imported_profiles_are_not_called_and_yield_to_the_problems_own():
    times = []
    problem = make_problem(profiles={"top": 5})
    imported = problem.with_imported_profiles(
        {"a": lambda time: times.append(time) or 2, "top": np.ones((1, 1))}
    )
    assert not times
    assert imported.parameters_at(0, 1).tolist() == [[2, 0, 5]]
    assert imported.replace(horizon=1).parameters_at(0, 1).tolist() == [[2, 0, 5]]
    assert imported.imported_profiles == {"a", "top"}
    assert problem.parameters_at(0, 1).tolist() == [[1, 0, 5]]
    assert not problem.imported_profiles


def test_other_round_off_leaves_a_given_tolerance_alone():
    band = dr.Constraint(lambda v: v.x, lower=-1, upper=1)
    problem = make_problem(constraints={"band": band, "own": replace(band, lower=None, tolerance=0.5)})
    changed = problem.with_round_off({"band": 0.1, "band_upper": 0.2, "own": 0.3})
    assert changed.tolerances.tolist() == [0.1, 0.2, 0.5]
    assert problem.tolerances.tolist() == [1e-8, 1e-8, 0.5]


def test_a_result_is_built_once_under_the_lock_and_belongs_to_its_problem():
    problem = make_problem()
    others_could_lock = []

    def build():
        with ThreadPoolExecutor(1) as pool:
            others_could_lock.append(pool.submit(SYMBOLIC_LOCK.acquire, blocking=False).result())
        return [problem.compiled("inner", list)]

    results = in_threads(lambda _: problem.compiled("outer", build))
    assert others_could_lock == [False]
    assert all(result is results[0] for result in results)
    assert problem.with_imported_profiles({}).compiled("outer", dict) == {}


@pytest.mark.parametrize("through", [ca.sin, TABLE, in_casadi], ids=["plain", "table", "casadi"])
def test_threads_that_share_a_new_problem_get_the_results_of_one_thread(through):
    def results(problem, index):
        draws = NOISE.draw(problem.model, 40 + 100 * index, 3, index)
        policy = Policy(np.zeros((3, 1)), np.array([[-0.5]]), np.zeros((3, 1)))
        rollout = Rollout(problem, np.ones(1), policy, draws, problem.parameters_at(0), np.zeros(1))
        return np.concatenate([rollout.margins.ravel(), rollout.costs])

    shared = make_problem(through)
    found = in_threads(lambda index: results(shared, index))
    for alone in (make_problem(through), cloudpickle.loads(cloudpickle.dumps(shared))):
        for index in range(THREADS):
            assert_array_equal(found[index], results(alone, index))
