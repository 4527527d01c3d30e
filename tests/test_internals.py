"""Each private name of another library that we use is still there, and means what it did."""

import gc
import weakref

import diffrax
import jax
import numpy as np
import pytest

from workbench.runtime.internals import diffeqsolve_without_jit


def test_diffeqsolve_without_jit_solves_alike_and_keeps_nothing_of_its_equations():
    def solved_and_kept(diffeqsolve):
        def decay(t, y, args):
            return -y

        def end(y0):
            return diffeqsolve(diffrax.ODETerm(decay), diffrax.Tsit5(), 0, 1, 0.1, y0).ys[0]

        return float(jax.jit(end)(1.0)), weakref.ref(decay)

    value, equations = solved_and_kept(diffeqsolve_without_jit)
    _, through_jit = solved_and_kept(diffrax.diffeqsolve)
    gc.collect()
    gc.collect()  # The first only frees the entries of JAX's caches.
    assert value == pytest.approx(np.exp(-1), rel=1e-5)
    assert equations() is None
    assert through_jit() is not None, "The public diffeqsolve would now do."
