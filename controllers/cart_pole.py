"""The cart-pole stops right at the end of its track, while the odd hard bump hits it.

drmpc simulate controllers/cart_pole.py --out out/
"""

import drmpc as dr
from models import cart_pole

modelled = cart_pole.uncertainty()
# To brake, the cart must first run ahead of its pole, so a bump near the end can leave no plan within a hard
# limit.
problem = cart_pole.problem().replace(
    constraints={"track": dr.Constraint(lambda v: v.position <= 1.0, soft=300)}
)
feedback = dr.ScenarioMPC(problem, modelled, scenarios=5, policy="feedback")
ball = dr.MMDBall(radius=0.01)
controllers = {
    "nominal": dr.ScenarioMPC(problem),
    "feedback": feedback,
    "tightened": dr.CertifiedMPC(
        feedback, modelled, ambiguity=ball, max_risk=0.05, samples=2000, tighten=True, scope="first_step"
    ),
}

# The margin one step ahead holds one bump, so these outliers move it by an MMD of at most 0.007 √2, inside the ball.
# The pole's length stays the same for a whole episode, so the loop's rate is observed, and not certified.
uncertainty = dr.shift(modelled, outliers=0.007, only=["bump"])
x0 = cart_pole.x0
steps = 60
episodes = 15
