import os
import subprocess
import sys
import threading
from pathlib import Path

import joblib
import numpy as np
import pytest

import drmpc as dr
from models import reactor, van_der_pol
from tests.studies.toys import aiming_at, assert_same, noise

SIZES = {"x0": van_der_pol.x0, "steps": 6, "episodes": 9}


@pytest.fixture(scope="module")
def controllers():
    from benchmarks.control import do_mpc_peer

    problem = van_der_pol.problem()
    uncertainty = van_der_pol.uncertainty()
    mpc = dr.ScenarioMPC(problem, uncertainty, scenarios=5)
    return {
        "safe": dr.CertifiedMPC(
            mpc, uncertainty, ambiguity=dr.MMDBall(0.01), max_risk=0.1, samples=500, tighten=True
        ),
        "policy": dr.from_policy(lambda x: 5 - 4 * x[0] - np.tanh(x[1]), problem),
        "batched": dr.from_policy(lambda x: 5 - np.array([[4.1, 1.3]]) @ x, problem, batched=True),
        "do-mpc": dr.from_do_mpc(do_mpc_peer.controller(dr.ScenarioMPC(problem), van_der_pol.x0)),
    }


@pytest.fixture(scope="module")
def serial(controllers):
    return run(controllers, workers=1)


def run(controllers, **options):
    """do-mpc's states have other names, so it has a study of its own."""
    ours = {name: controllers[name] for name in ("safe", "policy", "batched")}
    study = dr.simulate(ours, van_der_pol.uncertainty(), **SIZES, **options)
    errors = dr.Uncertainty(initial_state={"x": lambda rng, count: rng.normal(0, 0.02, (count, 2))})
    return {
        **study,
        **dr.simulate({"do-mpc": controllers["do-mpc"]}, errors, **SIZES | {"episodes": 4}, **options),
    }


def test_two_workers_give_the_same_bits(controllers, serial):
    assert_same(serial, run(controllers, workers=2))


def test_a_dask_cluster_gives_the_same_bits(controllers, serial):
    distributed = pytest.importorskip("distributed")
    options = {"n_workers": 1, "threads_per_worker": 2, "dashboard_address": None, "host": "127.0.0.1"}
    with distributed.LocalCluster(**options) as cluster, distributed.Client(cluster) as client:
        with joblib.parallel_config(backend="dask"):
            assert_same(serial, run(controllers))
        assert all(client.run(lambda dask_worker: dask_worker.state.executed_count).values())


def test_an_episode_is_the_same_alone_as_in_a_batch():
    policy = dr.from_policy(lambda x: [19 + x[0], -4500], reactor.problem())
    study = dr.simulate(policy, reactor.uncertainty(), x0=reactor.x0, steps=5, episodes=300)
    for episode in (0, 7, 255, 299):
        replay = study.replay("controller", episode)
        np.testing.assert_array_equal(replay.states, study["controller"].states[episode])
        np.testing.assert_array_equal(replay.margins, study["controller"].margins[episode])


def test_a_worker_that_dies_loses_nothing(tmp_path):
    parent = os.getpid()
    mark = tmp_path / "died"

    def plant(x, u, p):
        if os.getpid() != parent and p["w"] > 0.2 and not mark.exists():
            mark.touch()
            os._exit(1)
        return 0.5 * x + u + p["w"]

    arguments = {"plant": plant, "x0": [0], "steps": 5, "episodes": 600}
    study = dr.simulate(aiming_at(0), noise(), workers=2, **arguments)
    assert mark.exists()
    assert_same(study, dr.simulate(aiming_at(0), noise(), **arguments))


KILLED = """
import os, signal
import drmpc as dr
from tests.studies.toys import aiming_at

def plant(x, u, parent=os.getpid()):
    if os.getpid() != parent and os.getppid() == parent:
        os.kill(parent, signal.SIGKILL)
    return x

dr.simulate(aiming_at(0), plant=lambda x, u: plant(x, u), x0=[0], steps=1, episodes=4, workers=2)
"""


@pytest.mark.skipif(sys.platform == "win32", reason="POSIX signals")
def test_workers_end_when_their_parent_is_killed():
    # The output ends only when the last worker has. Left alone, joblib's wait for five minutes.
    root = Path(__file__).parents[2]
    assert (
        subprocess.run([sys.executable, "-c", KILLED], cwd=root, capture_output=True, timeout=200).returncode
        == -9
    )


def test_what_cannot_travel_is_named():
    lock = threading.Lock()
    with pytest.raises(TypeError, match="cannot be sent to a worker"):
        dr.simulate(
            aiming_at(0), plant=lambda x, u: x + lock.locked(), x0=[0], steps=1, episodes=4, workers=2
        )
