"""The battery study on measured data: calibrated from June to November 2018, run on the colder months after.

    python -m benchmarks.studies.battery bpat_2018_2019.csv [--out folder]

The file holds the hourly demand of the Bonneville Power Administration and its day-ahead forecast (US EIA Form
930), as cleaned by Ruggles, Farnham, Tong et al., Scientific Data 7, 155 (2020), CC BY 4.0. The environment
variable DRMPC_BPAT can give its path.
"""

import argparse
import os
from pathlib import Path

import drmpc as dr
from benchmarks.plants import header, line
from benchmarks.studies.methods import plan_figures

DESIGN = Path(__file__).parents[2] / "controllers" / "battery.py"
WARM = "2018-06/2018-11"
COLD = "2018-12/2019-03,2019-10/2019-12"


def default_path():
    return os.environ.get("DRMPC_BPAT")


def load(path, run=COLD, **options):
    return dr.load_design(DESIGN, **({"data": path} if path else {}), calibrate=WARM, run=run, **options)


def percent(interval):
    return f"{interval.value:.1%} ({interval.lower:.1%} to {interval.upper:.1%})"


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("data", nargs="?", default=default_path())
    parser.add_argument("--out")
    options = parser.parse_args()
    design = load(options.data)
    module = design.module
    tightened = design.controllers["tightened"]
    # The plain controllers are certified too, which leaves their plans as they are.
    controllers = {
        name: controller
        if controller is tightened
        else tightened.replace(controller=controller, tighten=False, scope="first_step")
        for name, controller in design.controllers.items()
    }
    study = dr.simulate(controllers, design.uncertainty, **design.arguments, out=options.out)
    warm, cold = (u.per_step["error_innovation"].ravel() for u in (module.modelled, design.uncertainty))
    print(f"{module.fit}\n\nBand {module.band:g}, power {module.power:g}, energy {module.energy:g}")
    print(
        f"{len(warm)} innovations with spread {warm.std():.2f}, then {len(cold)} with spread {cold.std():.2f}"
    )
    print(f"{design.episodes} days; MMD between the periods {dr.mmd(warm, cold):.3f}\n")
    header(
        "controller",
        "limit",
        "plans' figure, mean",
        "hours violating",
        "mean overshoot, MW",
        "cost per day",
        "plans met",
    )
    for name, run in study.items():
        cost = run.cost()
        met = run.verdict_counts().get("met", 0) / run.failed.size
        for row in ("shortfall", "surplus"):
            figures = (
                f"{plan_figures(run, row).mean():.1%}",
                percent(run.violation_rate(row)),
                f"{run.overshoots(row).mean():.0f}",
            )
            line(name, row, *figures, f"{cost.value:.1f} ± {cost.upper - cost.value:.1f}", f"{met:.1%}")
    print(f"\nFailed solves: {sum(run.failed.sum() for run in study.values())}")
    monitor = dr.ShiftMonitor.of(tightened)
    monitor.observe(cold)
    print(f"Hour by hour through the cold months: {monitor}")


if __name__ == "__main__":
    main()
