"""Our finite solver against cvxpy on 500 hard random programs: python -m benchmarks.risk.risk_agreement"""

import time

import numpy as np

import drmpc as dr
from benchmarks.risk import moment_programs


def main(cases=500):
    errors = []
    gaps = []
    times = []
    inaccurate = 0
    contradicted = 0
    dr.worst_case_expectation(**moment_programs.random_problem(cases)[0])
    for seed in range(cases):
        arguments, literal = moment_programs.random_problem(seed)
        start = time.perf_counter()
        ours = dr.worst_case_expectation(**arguments)
        times.append(time.perf_counter() - start)
        lower, upper = moment_programs.bracket(*literal)
        gaps.append(ours.gap)
        contradicted += ours.upper < lower - 1e-7 or ours.lower > upper + 1e-7
        if upper - lower > 1e-6:
            inaccurate += 1
        else:
            errors.append(max(abs(ours.upper - upper), abs(ours.lower - lower)))
        if ours.gap > 1e-5 or ours.upper < lower - 1e-7 or ours.lower > upper + 1e-7:
            print(f"seed {seed}: ours [{ours.lower:.8f}, {ours.upper:.8f}], cvxpy [{lower:.8f}, {upper:.8f}]")
    print(f"{len(errors)} programs where cvxpy's own gap is under 1e-6: largest difference {max(errors):.1e}")
    print(f"{inaccurate} where it is not; {contradicted} where the two brackets contradict each other")
    print(
        f"our largest gap {max(gaps):.1e}; time: median {np.median(times):.4f} s, longest {max(times):.3f} s"
    )


if __name__ == "__main__":
    main()
