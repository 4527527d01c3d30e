"""An explicit Runge-Kutta solver of Diffrax's, with its stages written out."""

from typing import Any, ClassVar

import diffrax
import equinox.internal as eqxi
import jax
import jax.numpy as jnp


class Unrolled(diffrax.AbstractAdaptiveSolver):
    """Diffrax loops over the stages. For small states, that loop costs more than the stages do."""

    solver: Any
    term_structure: ClassVar = diffrax.AbstractTerm

    @staticmethod
    def if_possible(solver: Any) -> Any:
        plain = isinstance(solver, diffrax.AbstractERK) and type(solver).step is _DIFFRAX_STEP
        return Unrolled(solver) if plain and solver.tableau.fsal else solver

    @property
    def interpolation_cls(self) -> Any:  # type: ignore[override]
        return self.solver.interpolation_cls

    def order(self, terms: Any) -> Any:
        return self.solver.order(terms)

    def error_order(self, terms: Any) -> Any:
        return self.solver.error_order(terms)

    def func(self, terms: Any, t0: Any, y0: Any, args: Any) -> Any:
        return terms.vf(t0, y0, args)

    def init(self, terms: Any, t0: Any, t1: Any, y0: Any, args: Any) -> Any:
        """The state is the slope at the step's start, which the step before has left."""
        return terms.vf(t0, y0, args)

    def step(
        self, terms: Any, t0: Any, t1: Any, y0: Any, args: Any, slope: Any, made_jump: Any
    ) -> Any:
        if made_jump is not False:
            slope = jax.lax.cond(
                eqxi.unvmap_any(made_jump), lambda: terms.vf(t0, y0, args), lambda: slope
            )
        tableau, length = self.solver.tableau, terms.contr(t0, t1)
        rises = [length * slope]
        for share, row in zip(tableau.c, tableau.a_lower, strict=True):
            y1 = y0 + _combined(row, rises)
            slope = terms.vf(t1 if share == 1 else t0 + float(share) * (t1 - t0), y1, args)
            rises.append(length * slope)
        dense = {"y0": y0, "y1": y1, "k": jnp.stack(rises)}
        return y1, _combined(tableau.b_error, rises), dense, slope, diffrax.RESULTS.successful


_DIFFRAX_STEP = diffrax.AbstractRungeKutta.step


def _combined(weights: Any, rises: list[jax.Array]) -> Any:
    return sum(float(weight) * rise for weight, rise in zip(weights, rises, strict=True) if weight)
