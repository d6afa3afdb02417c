"""Where a tape's inputs come from."""

from drmpc.modeling.expressions.native.scan import PER_BOTH, PER_SAMPLE, PER_STEP

__all__ = ["PER_BOTH", "PER_SAMPLE", "PER_STEP"]
