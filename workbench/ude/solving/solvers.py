"""Diffrax's Runge-Kutta solvers, adapted to small states in any units."""

from typing import Any

import diffrax
import equinox as eqx
import jax
import jax.numpy as jnp

from workbench.runtime.tracers import any_member
from workbench.ude.solving.stepsize import Controller

# Diffrax's root finder aims a hundred times below its tolerance.
_ROUNDING_ERRORS = 300


def adapted(solver: Any, controller: Controller) -> Any:
    runge_kutta = type(solver).step is diffrax.AbstractRungeKutta.step
    if not isinstance(solver, diffrax.AbstractImplicitSolver):
        explicit = runge_kutta and isinstance(solver, diffrax.AbstractERK)
        return _Unrolled(solver) if explicit and getattr(solver.tableau, "fsal", False) else solver
    if all(eqx.is_array_like(x) for x in (solver.root_finder.rtol, solver.root_finder.atol)):
        return solver  # The user chose them.
    if runge_kutta:
        return _Implicit(solver, controller)
    return _with_tolerances(solver, controller.rtol, controller.atol, controller.norm)


def _with_tolerances(solver: Any, rtol: jax.Array, atol: jax.Array, norm: Any) -> Any:
    return eqx.tree_at(
        lambda solver: (solver.root_finder.rtol, solver.root_finder.atol, solver.root_finder.norm),
        solver,
        (rtol, jax.lax.stop_gradient(atol), norm),
    )


class _Wrapper(diffrax.AbstractAdaptiveSolver):
    solver: Any

    @property
    def term_structure(self) -> Any:
        return self.solver.term_structure

    @property
    def term_compatible_contr_kwargs(self) -> Any:
        return self.solver.term_compatible_contr_kwargs

    @property
    def interpolation_cls(self) -> Any:  # type: ignore[override]
        return self.solver.interpolation_cls

    def order(self, terms: Any) -> Any:
        return self.solver.order(terms)

    def error_order(self, terms: Any) -> Any:
        return self.solver.error_order(terms)

    def func(self, terms: Any, t0: Any, y0: Any, args: Any) -> Any:
        return self.solver.func(terms, t0, y0, args)


class _Implicit(_Wrapper):
    """Diffrax solves for each stage's slope to a state's tolerance, which rounding may prevent."""

    controller: Controller

    def init(self, terms: Any, t0: Any, t1: Any, y0: Any, args: Any) -> Any:
        return self.solver.init(terms, t0, t1, y0, args)

    def step(
        self, terms: Any, t0: Any, t1: Any, y0: Any, args: Any, state: Any, made_jump: Any
    ) -> Any:
        controller, precision = self.controller, jnp.finfo(y0.dtype)
        rtol = jnp.maximum(controller.rtol, _ROUNDING_ERRORS * precision.eps)
        atol = (controller.atol + rtol * jnp.abs(y0)) / jnp.maximum(t1 - t0, precision.tiny**0.5)
        solver = _with_tolerances(self.solver, rtol, atol, controller.norm)
        return solver.step(terms, t0, t1, y0, args, state, made_jump)


class _Unrolled(_Wrapper):
    """Unrolls Diffrax's loop over the stages, which costs more than the stages of a small state."""

    def init(self, terms: Any, t0: Any, t1: Any, y0: Any, args: Any) -> Any:
        """The solver's state is the slope at the start of a step, reused from the last step."""
        return terms.vf(t0, y0, args)

    def step(
        self, terms: Any, t0: Any, t1: Any, y0: Any, args: Any, slope: Any, made_jump: Any
    ) -> Any:
        if made_jump is not False:
            slope = jax.lax.cond(
                any_member(made_jump), lambda: terms.vf(t0, y0, args), lambda: slope
            )
        tableau, length = self.solver.tableau, terms.contr(t0, t1)
        rises = [length * slope]
        for share, row in zip(tableau.c, tableau.a_lower, strict=True):
            y1 = y0 + _combined(row, rises)
            slope = terms.vf(t1 if share == 1 else t0 + float(share) * (t1 - t0), y1, args)
            rises.append(length * slope)
        dense = {"y0": y0, "y1": y1, "k": jnp.stack(rises)}
        return y1, _combined(tableau.b_error, rises), dense, slope, diffrax.RESULTS.successful


def _combined(weights: Any, rises: list[jax.Array]) -> Any:
    return sum(float(weight) * rise for weight, rise in zip(weights, rises, strict=True) if weight)
