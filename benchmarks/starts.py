"""How often default `fit` finds the best minimum from a poor guess, beside SciPy with restarts.

    python benchmarks/starts.py [pinene monod ...] [--guesses 20] [--no-peer]

Each guess is log-uniform within a factor of 1,000 of the truth. A run succeeds with a loss within
2% of the one that `least_squares` reaches from the truth. The peer is `least_squares` on the
logarithms of the parameters, with LSODA. It is charged for as many runs as it needs to succeed as
often as `fit` does, but at most 95% of the time. Times are processor seconds, and ours include one
compilation for each problem.
"""

import argparse
import math
import statistics
import sys
import time
import warnings

import numpy as np
from classics import FRESH, TUNED
from harness import all_met, describe_machine
from scipy.optimize import least_squares

import workbench as wb

CLOSE, RELIABLE = 1.02, 0.95


def loss_function(classic):
    measured = classic.measurements()

    def residuals(logarithms):
        with warnings.catch_warnings(action="ignore"):
            error = (classic.paths(np.exp(logarithms)) - measured) / measured.std(axis=(0, 1))
        return np.nan_to_num(error, nan=1e3).clip(-1e3, 1e3).ravel() / np.sqrt(error.size)

    return residuals


def peer_loss(residuals, guess):
    return 2 * least_squares(residuals, np.log(guess), diff_step=1e-5, max_nfev=100).cost


def our_run(model, data):
    """The loss, and whether the user was told that all is well."""
    with warnings.catch_warnings(record=True) as told:
        warnings.simplefilter("always", wb.WorkbenchWarning)
        try:
            fit = wb.fit(model, data, progress=False)
        except wb.WorkbenchError:
            return np.inf, False
    return fit.loss, fit.status == "converged" and not told


def timed(work, *arguments):
    began = time.process_time()
    return work(*arguments), time.process_time() - began


def race(name, classic, options):
    residuals, model, data = loss_function(classic), classic.modeller(), classic.dataset()
    powers = np.random.default_rng(1).uniform(-3, 3, (options.guesses, len(classic.truth)))
    guesses, best = classic.truth * 10**powers, peer_loss(residuals, classic.truth)
    runs, seconds = zip(*(timed(our_run, model(guess), data) for guess in guesses), strict=True)
    found = sum(loss <= CLOSE * best for loss, _ in runs)
    silent = sum(loss > CLOSE * best and content for loss, content in runs)
    line = f"{name}: found {found} of {len(runs)}, {silent} silently wrong"
    line, sooner = f"{line}, {statistics.mean(seconds):.2f} s", np.nan
    if options.peer:
        losses, theirs = zip(*(timed(peer_loss, residuals, x) for x in guesses), strict=True)
        hits = sum(loss <= CLOSE * best for loss in losses)
        # If it never succeeds, it is credited with one success.
        chance, wanted = np.clip(np.array([max(hits, 1), found]) / len(runs), 1e-9, RELIABLE)
        restarts = max(math.ceil(math.log(1 - wanted) / math.log(1 - chance) - 1e-9), 1)
        sooner = restarts * statistics.mean(theirs) / statistics.mean(seconds)
        line += (
            f"; SciPy found {hits}, and needs {restarts} runs of {statistics.mean(theirs):.2f} s"
        )
    print(line, flush=True)
    return found, silent, sooner


def verdicts(label, results, guesses):
    found, silent, sooner = np.transpose(results)
    share, sooner = found.sum() / guesses / len(found), np.median(sooner)
    yield share >= RELIABLE, f"{label}: the best minimum in {share:.1%} of runs (at least 95%)"
    yield not silent.any(), f"{label}: {silent.sum():.0f} wrong without a warning (none)"
    if not np.isnan(sooner):
        yield (
            sooner >= 3,
            f"{label}: {sooner:.2f} times sooner than SciPy at the median (at least 3)",
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("problems", nargs="*", default=TUNED | FRESH)
    parser.add_argument("--guesses", type=int, default=20)
    parser.add_argument("--peer", action=argparse.BooleanOptionalAction, default=True)
    options, checks = parser.parse_args(), []
    describe_machine()
    for label, half in (("tuned on", TUNED), ("fresh", FRESH)):
        if results := [race(x, half[x], options) for x in half if x in options.problems]:
            checks += verdicts(label, results, options.guesses)
    sys.exit(not all_met(checks))
