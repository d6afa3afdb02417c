"""Certify one long record of a plant, cut into windows. `drmpc certify FILE --window 60 ...` does the same."""

import numpy as np
from scipy.signal import lfilter

import drmpc as dr

# Stands in for a logger's file: a month of one temperature a minute, with a memory of ten minutes.
log = {"temperature": 135 + lfilter([0.44], [1, -0.9], np.random.default_rng(0).normal(size=43_200))}
ball = dr.MMDBall(radius=0.01)
try:
    dr.certify_log(log, "temperature <= 140", ball, max_risk=0.05, window=5)
except ValueError as refusal:
    print(refusal, end="\n\n")
print(dr.certify_log(log, "temperature <= 140", ball, max_risk=0.05, window=60))
