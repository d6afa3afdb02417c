"""Whether the tests notice one-line faults that would make a risk too low or a plan wrong.

    python -m benchmarks.mutations [NAME ...] [--check]

A NAME picks the mutations whose names contain it. Each is made in a temporary copy of the checkout, and is killed
if a test then fails. The exit code is 1 if one survives, or if its old text does not occur exactly once.
"""

import argparse
import os
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

import pytest

from benchmarks.plants import header, line

CHECKOUT = Path(__file__).resolve().parents[1]
LATER_FOLDERS = ("studies", "audits", "adapters")  # Slower tests, which only the survivors meet


class Mutation(NamedTuple):
    name: str
    file: str  # Under drmpc/
    old: str
    new: str
    harm: str


MUTATIONS = (
    Mutation(
        "certify on the tuning samples",
        "assurance/certifying/certifier.py",
        "holdout.certifying(plan.step, self.coverage(plan).steps, key, count)",
        "holdout.tuning(plan.step, self.coverage(plan).steps, count)",
        "The back-offs were fitted to the samples that certify them.",
    ),
    Mutation(
        "flip the delta split",
        "assurance/certifying/certifier.py",
        "share * requirement.delta",
        "requirement.delta / share",
        "Each attempt gets more than the whole delta.",
    ),
    Mutation(
        "reuse samples in the second attempt",
        "assurance/certifying/certifier.py",
        "attempt + _ATTEMPTS_PER_DEPTH",
        "_ATTEMPTS_PER_DEPTH",
        "The samples that asked for a second plan also certify it.",
    ),
    Mutation(
        "keep a refuted support",
        "assurance/certifying/margins.py",
        "if has_diverged or top > ends[entry, 1]:",
        "if has_diverged:",
        "The set cannot move mass to where rollouts have been seen.",
    ),
    Mutation(
        "trust structure over spread",
        "assurance/certifying/margins.py",
        "if has_diverged or not is_negligible(spread, limits.tolerances[entry]):",
        "if has_diverged:",
        "A margin that a random policy moves counts as certain, with a risk of 0.",
    ),
    Mutation(
        "count no draws through a replayed policy",
        "assurance/certifying/margins.py",
        "feedback = has_gain or plan.replay is not None",
        "feedback = has_gain",
        "Draws that reach a margin through a policy's reaction get no share of the ball.",
    ),
    Mutation(
        "count a constant at one lag only",
        "assurance/certifying/draw_counts.py",
        "np.logical_or.accumulate(influence.of_parameters(group, steps, feedback=feedback), axis=1)",
        "influence.of_parameters(group, steps, feedback=feedback)",
        "A constant that acts without memory is not counted after the first step.",
    ),
    Mutation(
        "count a step too few in all",
        "assurance/certifying/draw_counts.py",
        "lags.shape[1] - int(effective[0]) if",
        "lags.shape[1] - int(effective[0]) - 1 if",
        "The joint risk lets one draw too few shift.",
    ),
    Mutation(
        "judge only what an input can move",
        "assurance/certifying/coverage.py",
        "judged = problem.enforced\n",
        "judged = problem.enforced & problem.controllable\n",
        "A plan holds although a step inside the dead time is too risky.",
    ),
    Mutation(
        "ignore the offset of the reach",
        "assurance/certifying/coverage.py",
        "at_reach = problem.lags[:, None]",
        "at_reach = (problem.reach - 1)[:, None]",
        "A constraint that involves an input is judged at the wrong step, or not at all.",
    ),
    Mutation(
        "check only the first forecast",
        "assurance/certifying/forecasts.py",
        "known = plan.parameters[: draws.steps]",
        "known = plan.parameters[:1]",
        "Draws silently replace a forecast that leaves the nominal value later.",
    ),
    Mutation(
        "read a moving limit a step early",
        "assurance/certifying/on_state.py",
        "known=plan.parameters[1:]",
        "known=plan.parameters[:-1]",
        "With the set on the state, a limit that closes in is taken to be further away.",
    ),
    Mutation(
        "certify on one tuning row",
        "assurance/holdout/rows.py",
        "rest = unused[half:]",
        "rest = unused[half - 1 if half else 0 :]",
        "In a tube or an audit, one recorded row both tunes and certifies.",
    ),
    Mutation(
        "take overlapping windows as independent",
        "assurance/holdout/holdout.py",
        "return np.arange(steps) // spacing + 1",
        "return np.maximum((np.arange(steps) + 1) // spacing, 1)",
        "The stride is rounded down, so samples that share a row count as independent.",
    ),
    Mutation(
        "share a stream with the wrapper inside",
        "assurance/holdout/holdout.py",
        "self._stream = [seed, len(planning_data)]",
        "self._stream = [seed, 0]",
        "An outer wrapper certifies on the samples that chose the inner one's plan.",
    ),
    Mutation(
        "keep the first column of the trajectories",
        "assurance/holdout/holdout.py",
        "key = (stream, self.uncertainty.first_column(clock, steps), steps, count)",
        "key = (stream, 0, steps, count)",
        "Later steps are certified on the recorded disturbances of step 0.",
    ),
    Mutation(
        "shift a stretch the wrong way",
        "assurance/holdout/shared_rows.py",
        "(start if long is mine else -start)",
        "start",
        "If the certificate has a part of the controller's data, the wrong rows are held out.",
    ),
    Mutation(
        "hold out only the last use",
        "assurance/holdout/shared_rows.py",
        "used |= _matching_rows(pairs, rows)",
        "used = _matching_rows(pairs, rows)",
        "Where two controllers had a say, the rows of one certify.",
    ),
    Mutation(
        "forget the earlier plans' rows",
        "assurance/certified.py",
        "self._certified(plan, earlier, schedule)",
        "self._certified(plan, None, schedule)",
        "Rows that chose the state also certify the plan from it.",
    ),
    Mutation(
        "give each calibrated entry the whole delta",
        "assurance/certifying/calibrating.py",
        "part * delta",
        "delta",
        "The plan leans on whichever entry was unlucky, so that holds loses its confidence.",
    ),
    Mutation(
        "ignore saturation in a calibration",
        "assurance/certifying/calibration.py",
        "if not reached[place] + offset <= 0:",
        "if False:",
        "A feedback that saturates is certified as if it were linear.",
    ),
    Mutation(
        "drop the user's back-off",
        "assurance/tightening/step.py",
        "backoff = fixed + extra",
        "backoff = extra",
        "A tightened plan comes closer to the limit than the user asked.",
    ),
    Mutation(
        "retry on recorded rows",
        "assurance/tightening/step.py",
        "may_retry = aims_at_risk and not self._certifier.uncertainty.row_counts",
        "may_retry = aims_at_risk",
        "The certifying rows choose the plan that they then certify.",
    ),
    Mutation(
        "forget the trial plans' rows",
        "assurance/tightening/samples.py",
        "tuning=tuning, also_used=self.planning_data)",
        "tuning=tuning)",
        "Rows that steered the search, or earlier steps, certify.",
    ),
    Mutation(
        "allow each entry another row's risk",
        "assurance/tightening/rules.py",
        "allowed = np.repeat([requirement.allowed[row]",
        "allowed = np.tile([requirement.allowed[row]",
        "With a risk for each constraint, the strict one is backed off too little at some steps.",
    ),
    Mutation(
        "take the mean gradient",
        "assurance/tightening/scenario_rules.py",
        "np.max(squared_gradients, axis=2)",
        "np.mean(squared_gradients, axis=2)",
        "A curved constraint gets less back-off than the rule states.",
    ),
    Mutation(
        "forget a tube's restart",
        "assurance/tube/error.py",
        "has_restarted = np.logical_or.accumulate(restarts, axis=0)",
        "has_restarted = restarts",
        "A run that left the tube counts as safe again once the sampled error returns.",
    ),
    Mutation(
        "certify a tube on its tuning samples",
        "assurance/tube/mpc.py",
        "fresh = holdout.certifying(0, self.steps)",
        "fresh = holdout.tuning(0, self.steps)",
        "The width and the back-offs were fitted to the samples that certify the run.",
    ),
    Mutation(
        "count a tube's draws a step late",
        "assurance/tube/whole_run.py",
        "elapsed = np.arange(steps) + problem.offsets[:, None]",
        "elapsed = np.maximum(np.arange(steps), problem.offsets[:, None])",
        "From the second step on, one draw too few may shift.",
    ),
    Mutation(
        "take a tube's back-offs a step late",
        "assurance/tube/steering.py",
        "own = self._backoffs_from(earlier.step + 1)",
        "own = self._backoffs_from(earlier.step)",
        "The nominal state keeps the back-off of the step before, which is less than the certificate assumes.",
    ),
    Mutation(
        "replay the planned input",
        "control/plan.py",
        "plan = self if self.applied_input is None else self.with_first_input(self.applied_input)",
        "plan = self",
        "The certificate of an overridden input is that of the planned one.",
    ),
    Mutation(
        "tell uses apart by their shape only",
        "control/planning_data.py",
        "self._digest = digest.digest()",
        "self._digest = repr({kind: len(used) for kind, used in self.rows.items()}).encode()",
        "Two controllers with equally many rows share a hold-out, so the rows of one certify.",
    ),
    Mutation(
        "forget what a recovery rests on",
        "control/controller.py",
        "else _resting_on(plan.recovery, data, depth)",
        "else plan.recovery",
        "The recovery of a user's wrapper is certified on the draws that accepted its inputs.",
    ),
    Mutation(
        "follow one link within a step",
        "modeling/influence.py",
        "step = _product(_closure(step[:, :nx]), step)",
        "step = _product(step[:, :nx], step)",
        "In a continuous chain of three states, an input or a draw seems not to reach the first step.",
    ),
    Mutation(
        "take the least stride for the joint risk",
        "risk/certificates/margin_table.py",
        "samples = self.independent(self.strides[chosen].max())",
        "samples = self.independent(self.strides[chosen].min())",
        "Overlapping windows count as independent in the joint risk.",
    ),
    Mutation(
        "leave the entries out of the joint risk",
        "risk/certificates/certificate.py",
        "self.evidence.joint(self.ambiguity, self.listed, self._risks)",
        "self.evidence.joint(self.ambiguity, self.listed, self._judged_risks)",
        "A certain violation inside the dead time is missing from the joint risk.",
    ),
    Mutation(
        "let one draw shift in total variation",
        "risk/sets/divergence.py",
        "np.where(draws == 1, self.radius, 1 - agree)",
        "np.where(draws <= 2, self.radius, 1 - agree)",
        "A margin with two draws is covered for outliers in one only.",
    ),
    Mutation(
        "log a bound at the step that made it",
        "studies/certificate_log.py",
        "self._bound(episode, step + ahead, row, bound)",
        "self._bound(episode, step, row, bound)",
        "With dead time, a study sets each step's violations against another step's bound.",
    ),
)


def applies(mutation):
    source = CHECKOUT / "drmpc" / mutation.file
    return source.exists() and source.read_text("utf-8").count(mutation.old) == 1


def stages(copy, mutation):
    """The test files to run, the likeliest first. Collecting the later stages costs their imports."""
    mirror = (copy / "tests" / mutation.file).parent
    seen = set()
    for folders in ([mirror, copy / "tests/assurance"], [copy / "tests" / name for name in LATER_FOLDERS]):
        found = dict.fromkeys(file for folder in folders for file in sorted(folder.rglob("test_*.py")))
        yield [file for file in found if file not in seen]
        seen.update(found)


def first_failure(copy, tests):
    """The first of `tests` that fails in `copy`, or None."""
    # Bytecode is dated to the second, so that of one mutant could pass for that of the next.
    settings = os.environ | {"PYTHONPATH": str(copy), "PYTHONDONTWRITEBYTECODE": "1"}
    command = [sys.executable, "-m", "pytest", "-x", "-q", "--tb=no", "-p", "no:cacheprovider", *tests]
    run = subprocess.run(command, cwd=copy, env=settings, capture_output=True, text=True)
    if run.returncode == pytest.ExitCode.OK:
        return None
    failure = re.search(r"^(?:FAILED|ERROR) (\S+::\w+)", run.stdout, re.MULTILINE)
    if run.returncode != pytest.ExitCode.TESTS_FAILED or failure is None:
        raise RuntimeError(f"the tests did not run:\n{run.stdout}{run.stderr}")
    return failure[1]


def killer(copy, mutation):
    """The first test that fails with `mutation` made in `copy`, or None."""
    source = copy / "drmpc" / mutation.file
    original = source.read_text("utf-8")
    source.write_text(original.replace(mutation.old, mutation.new), "utf-8")
    try:
        failures = (first_failure(copy, tests) for tests in stages(copy, mutation))
        return next(filter(None, failures), None)
    finally:
        source.write_text(original, "utf-8")


def count_killed(mutations):
    """Prints a line for each mutation."""
    killers = []
    with tempfile.TemporaryDirectory() as folder:
        copy = Path(folder).resolve() / "checkout"
        shutil.copytree(CHECKOUT, copy, ignore=shutil.ignore_patterns(".*", "venv"))
        header("mutation", "killed by")
        for mutation in mutations:
            test = killer(copy, mutation)
            line(mutation.name, test or f"SURVIVED. {mutation.harm}")
            if test:
                killers.append(test)
        broken = first_failure(copy, sorted(set(killers))) if killers else None
    if broken:
        raise RuntimeError(f"{broken} fails with no mutation too, so it has killed nothing")
    return len(killers)


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=[""], metavar="NAME")
    parser.add_argument("--check", action="store_true", help="only see that each mutation still applies")
    options = parser.parse_args(arguments)
    chosen = [mutation for mutation in MUTATIONS if any(part in mutation.name for part in options.names)]
    if not chosen:
        parser.error(f"no such mutation. Known: {', '.join(mutation.name for mutation in MUTATIONS)}")

    usable = []
    for mutation in chosen:
        if applies(mutation):
            usable.append(mutation)
        else:
            print(f"{mutation.name}: {mutation.old!r} does not occur exactly once in drmpc/{mutation.file}")
    if options.check:
        print(f"{len(usable)} of {len(chosen)} apply.")
        return int(len(usable) < len(chosen))
    killed = count_killed(usable)
    print(f"\n{killed} of {len(chosen)} killed.")
    return int(killed < len(chosen))


if __name__ == "__main__":
    sys.exit(main())
