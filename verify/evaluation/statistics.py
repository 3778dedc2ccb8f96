"""Significance tests and confidence intervals for a paired comparison. This is the only module that needs scipy."""

import math
from collections.abc import Sequence
from importlib.util import find_spec
from itertools import count
from statistics import NormalDist, fmean

from msgspec import Struct
lazy import numpy
lazy from scipy.stats import binomtest, bootstrap

from verify.base.errors import InputError

DEFAULT_ALPHA = 0.05
BOOTSTRAP_RESAMPLE_COUNT = 10_000
_BOOTSTRAP_SEED = 0
_MAX_BATCH_VALUE_COUNT = 1 << 22  # bounds the memory of one bootstrap batch to 32 MiB of float64


class Estimate(Struct, frozen=True):
    value: float
    low: float
    high: float


def require_scipy() -> None:
    if not find_spec("scipy"):
        raise InputError("this command needs scipy; install it with: pip install scipy")


def compute_p_value(win_count: int, loss_count: int) -> float:
    """Return the p-value of the exact two-sided McNemar test, which is the sign test on the discordant pairs."""
    return float(binomtest(win_count, win_count + loss_count).pvalue) if win_count + loss_count else 1.0


def compute_required_wins(loss_count: int, alpha: float) -> int:
    """Return the fewest wins that are significant at `alpha` against `loss_count` losses. For 0, this is the floor."""
    return next(win_count for win_count in count(loss_count + 1) if compute_p_value(win_count, loss_count) <= alpha)


def estimate_mean_change(differences: Sequence[float], alpha: float) -> Estimate:
    """Return the mean of `differences` with a percentile bootstrap interval, which is deterministic."""
    mean = fmean(differences)
    if len(set(differences)) == 1:
        return Estimate(mean, mean, mean)
    low, high = bootstrap(
        (numpy.array(sorted(differences), float),),
        numpy.mean,
        n_resamples=BOOTSTRAP_RESAMPLE_COUNT,
        batch=max(1, _MAX_BATCH_VALUE_COUNT // len(differences)),
        confidence_level=1 - alpha,
        method="percentile",
        rng=_BOOTSTRAP_SEED,
    ).confidence_interval
    return Estimate(mean, float(low), float(high))


def estimate_mean_score(scores: Sequence[float]) -> Estimate:
    """Return the mean with Wilson's 95% interval, which is conservative for scores strictly between 0 and 1."""
    mean = fmean(scores)
    z_squared_over_n = NormalDist().inv_cdf(1 - DEFAULT_ALPHA / 2) ** 2 / len(scores)
    center = mean + z_squared_over_n / 2
    margin = math.sqrt(z_squared_over_n * mean * (1 - mean) + z_squared_over_n**2 / 4)
    denominator = 1 + z_squared_over_n
    return Estimate(mean, max(0, (center - margin) / denominator), min(1, (center + margin) / denominator))
