"""How far apart two samples of one normal distribution are. MMD falls as 1/√n in any dimension; Wasserstein stalls."""

import matplotlib.pyplot as plt
import numpy as np

import drmpc as dr

rng = np.random.default_rng(0)
counts = np.array([16, 64, 256, 512])
figure, panels = plt.subplots(1, 2, figsize=(10, 4), layout="constrained", sharey=True)
for axes, (name, ball) in zip(
    panels, {"MMD": dr.MMDBall(0), "Wasserstein": dr.WassersteinBall(0)}.items(), strict=True
):
    for dimension in (1, 2, 4, 16):
        errors = [
            np.mean([dr.covering_radius(*rng.normal(size=(2, count, dimension)), ball) for _ in range(6)])
            for count in counts
        ]
        rate = np.polyfit(np.log(counts), np.log(errors), 1)[0]
        axes.loglog(counts, errors, "o-", label=f"dimension {dimension}: n^{rate:.2f}")
        print(f"{name}, dimension {dimension}: the error goes as n^{rate:.2f}")
    axes.set(xlabel="samples", title=name)
    axes.set_xticks(counts, counts)
    axes.set_xticks([], minor=True)
    axes.legend(frameon=False)
panels[0].set_ylabel("distance between two samples of one source")
figure.savefig("sampling_error.png", dpi=110)
