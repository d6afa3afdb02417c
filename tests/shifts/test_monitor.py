import numpy as np
import pytest

import drmpc as dr
from tests.studies.toys import noise, tightened


def watch(rng, stream, samples=2000, ball=dr.MMDBall(0.01), **options):  # noqa: B008
    monitor = dr.ShiftMonitor(rng.normal(size=(samples, *stream.shape[1:])), ball, **options)
    monitor.observe(stream)
    return monitor


@pytest.mark.parametrize("samples", [60, 2000])
def test_false_alarms_stay_rare_on_the_edge_of_the_ball(samples):
    rng = np.random.default_rng(0)
    ball = dr.MMDBall(0.05, dr.GaussianKernel(0.7))
    edge = dr.explain_radius(ball).mean_shift
    alarms = [watch(rng, rng.normal(edge, 1, 1000), samples, ball, false_alarm=0.2).alarm for _ in range(40)]
    assert np.mean(alarms) <= 0.2


@pytest.mark.parametrize(
    "ball", [dr.MMDBall(0.01), dr.KLBall(0.001), dr.TotalVariationBall(0.01), dr.WassersteinBall(0.02)]
)
@pytest.mark.parametrize(("mean", "spread"), [(1, 1), (0, 2.5), (0, 0.2)])
def test_a_change_after_a_quiet_stretch_is_found(ball, mean, spread):
    rng = np.random.default_rng(1)
    monitor = watch(rng, np.concatenate([rng.normal(size=600), rng.normal(mean, spread, 400)]), ball=ball)
    assert 600 < monitor.alarm_at <= 1000


def test_vectors_one_at_a_time_equal_a_batch():
    rng = np.random.default_rng(2)
    samples = rng.normal(size=(1000, 2))
    stream = rng.normal([0, 1.5], 1, size=(300, 2))
    whole, single = (dr.ShiftMonitor(samples, dr.MMDBall(0.01)) for _ in range(2))
    assert whole.observe(stream)
    assert [single.observe(row) for row in stream].index(True) + 1 == whole.alarm_at
    with pytest.raises(ValueError, match=r"shape \(2,\)"):
        whole.observe([1.0, 2.0, 3.0])
    with pytest.raises(ValueError, match="NaN"):
        whole.observe([1.0, np.nan])


def test_a_controller_is_watched_through_its_steps_and_refreshed():
    safe = tightened(
        uncertainty=dr.Uncertainty(per_step={"w": np.random.default_rng(0).normal(0, 0.1, 4000)}),
        scope="first_step",
    )
    monitor = dr.ShiftMonitor.of(safe)
    plan = safe.plan([0.0])
    gusts = np.random.default_rng(3).normal(0, 0.25, 2000)
    for gust in gusts[:20]:
        monitor.observe_step(plan, plan.u + gust)
    np.testing.assert_allclose(monitor.recent[:, 0], gusts[:20], atol=1e-9)
    assert monitor.observe(gusts[20:])
    renewed = monitor.refresh("samples")
    wider = monitor.refresh("radius")
    assert renewed.controller.plan([0.0]).backoff["top"][0] > 2 * plan.backoff["top"][0]
    assert wider.controller.ambiguity.radius >= dr.mmd(monitor.samples, gusts)
    later = np.random.default_rng(4).normal(0, 0.25, 1000)
    assert not renewed.observe(later) and not wider.observe(later)


def test_a_step_with_a_hidden_state_error_is_not_taken_for_a_disturbance():
    doubtful = dr.Uncertainty(per_step=noise().per_step, initial_state={"x": noise().per_step["w"]})
    safe = tightened(uncertainty=doubtful)
    with pytest.raises(ValueError, match="does not reveal"):
        dr.ShiftMonitor.of(safe).observe_step(safe.plan([0.0]), [1.0])
