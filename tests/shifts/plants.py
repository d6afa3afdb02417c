"""Plants whose margins are sums of standard normal draws."""

import drmpc as dr

LIMIT = 1.0


def chain(delay=0, gain=1.0):
    """x⁺ = x + (the input of `delay` steps ago) + gain · w. The margin at the reach holds delay + 1 draws."""
    queue = [f"q{index}" for index in range(delay)]

    def step(v):
        inputs = [getattr(v, name) for name in queue] + [v.u]
        return {"x": v.x + inputs[0] + gain * v.w} | dict(zip(queue, inputs[1:], strict=True))

    model = dr.Model.discrete(step, states=["x", *queue], inputs=["u"], parameters={"w": 0.0})
    return dr.ControlProblem(model, delay + 1, state_bounds={"x": (None, LIMIT)})


def backing_off(problem, distance):
    """The policy under which the margin at the reach is the sum of the draws on the way, minus `distance`."""
    return dr.from_policy(lambda x: LIMIT - distance - x.sum(), problem)
