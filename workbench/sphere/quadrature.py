"""Choose the nodes that a weight needs, and weigh them."""

import dataclasses
import math
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

from workbench.runtime.display import Summarised, Summary
from workbench.runtime.errors import WorkbenchError
from workbench.runtime.memory import Budget
from workbench.runtime.tracers import being_compiled, is_traced
from workbench.sphere.grid import Errors, Grid
from workbench.sphere.host import frozen, known, namespace
from workbench.sphere.rules import Band, GaussKronrod, GaussLegendre, Rule, with_poles
from workbench.sphere.verdict import Verdict, usable_tolerance
from workbench.sphere.weight import Weight

_MOST_ROUNDS = 200
_MOST_POINTS = 2**22


class Quadrature(Summarised, eqx.Module):
    """The nodes that serve every entry of a kernel, with the weight folded in."""

    theta: Any
    phi: Any
    """One angle, if the weight does not read φ."""
    weights: Any
    """`(theta, phi)`: the weight, times the solid angle of each node, over `exp(log_scale)`."""
    log_scale: Any
    error: Any
    """An estimate, relative to the integral of |weight| times the harmonics' peak product."""

    @property
    def nodes(self) -> int | tuple[int, int]:
        """The counts, as `Kernel` takes them. With `edges`, Gauss-Legendre takes one piece's."""
        in_theta, in_phi = self.weights.shape[-2:]
        return in_theta if in_phi == 1 else (in_theta, in_phi)

    def _summary(self) -> Summary:
        in_theta, in_phi = self.weights.shape[-2:]
        nodes = f"{in_theta:,} in theta" + f", {in_phi:,} in phi" * (in_phi > 1)
        traced = is_traced(self.error)
        error = "traced" if traced else f"{np.max(self.error):.1g}"
        return Summary("Quadrature", [("nodes", nodes), ("error estimate", error)])


class Request(NamedTuple):
    """What the user chose. None leaves it to the weight."""

    band: Band
    rule: type[Rule]
    in_theta: int | None
    in_phi: int | None
    tolerance: float | None

    def rules(self, compiled: bool) -> list[Rule]:
        if self.in_theta:
            return [self.rule(self.in_theta)]
        extras = [self.rule.FIXED_EXTRA] if compiled else self.rule.EXTRAS
        return [self.rule.beyond(self.band, extra) for extra in extras]

    def azimuths(self, compiled: bool) -> list[int]:
        extras = [GaussLegendre.FIXED_EXTRA] if compiled else GaussLegendre.EXTRAS
        return [self.in_phi] if self.in_phi else [self.band.winding + 2 * x for x in extras]


def weigh(request: Request, weight: Weight, edges: Any, budget: Budget) -> Quadrature:
    edges, compiled = _checked_edges(edges), being_compiled()
    still, tolerance = frozen(edges), usable_tolerance(request.tolerance, request.band)
    grid, breaks, errors = _search(request, weight, still, tolerance, compiled, budget)
    verdict = Verdict(grid, tolerance, len(edges), fixed=compiled or bool(request.in_theta))
    one = verdict.on_errors(errors, 0) * verdict.on_derivatives(weight, breaks, edges)
    if is_traced(edges):
        # Zero, but with the derivative that carries the nodes along with the edges.
        breaks += jnp.interp(breaks, with_poles(still, np.pi), with_poles(edges - still, 0))
    theta, solid = grid.measure(breaks)
    log_scale = weight.log_scale(theta, grid.phi)
    weights = weight.values(theta, grid.phi, log_scale) * (solid * one)
    return Quadrature(theta, grid.phi, weights, log_scale, errors.total)


def _search(
    request: Request,
    weight: Weight,
    edges: Any,
    tolerance: float,
    compiled: bool,
    budget: Budget,
) -> tuple[Grid, Any, Errors]:
    """Add nodes until the weight is resolved, and two derivatives if it may be differentiated."""
    places, weight = weight.traced, weight.frozen()
    order = 2 if places else 0
    rules = iter(request.rules(compiled))
    azimuths = iter(request.azimuths(compiled) if weight.reads_phi else [1])
    grid, before = Grid(next(rules), request.band, next(azimuths)), math.inf

    def memory(grid: Grid) -> float:
        return (order + 1) * grid.memory(len(edges), weight.numbers_per_point)

    budget.require(memory(grid), "Evaluating the weight", "Use fewer nodes, or a smaller network.")
    while True:
        breaks = grid.rule.first_breaks(grid.band, edges)
        if isinstance(grid.rule, GaussKronrod):
            goal = usable_tolerance(None, grid.band) if tolerance == math.inf else tolerance
            breaks = _adapted(grid, weight, breaks, places, order, goal / 2, compiled)
        errors = grid.errors(weight, breaks, places, order)
        if compiled or known(~errors[0].finite):
            break
        worst = jax.tree.map(lambda *each: namespace(each).stack(each).max(axis=0), *errors)
        only_rounding = (worst.total <= worst.rounding) & (worst.total > before / 2)
        if not known((worst.total > tolerance) & ~only_rounding):
            break
        if known(worst.azimuthal > worst.polar / 4) and (more := next(azimuths, None)):
            finer = dataclasses.replace(grid, azimuths=more)
        else:
            finer = dataclasses.replace(grid, rule=next(rules, grid.rule))
        points = finer.nodes(len(edges)) * finer.azimuths
        if finer == grid or points > _MOST_POINTS:
            break
        budget.require(memory(finer), "Resolving the weight", "Raise the tolerance.")
        grid, before = finer, worst.total
    return grid, breaks, errors[0]


def _adapted(
    grid: Grid,
    weight: Weight,
    breaks: Any,
    places: tuple[int, ...],
    order: int,
    goal: float,
    compiled: bool,
) -> Any:
    def halve(state: Any) -> Any:
        errors = [each.by_interval for each in grid.errors(weight, state[0], places, order)]
        worst = namespace(errors).stack(errors).max(axis=0)
        return *GaussKronrod.halved(grid.rule, state[0], worst, goal), state[2] + 1

    def going(state: Any) -> Any:
        return state[1] & (state[2] < _MOST_ROUNDS)

    state = breaks, True, 0
    if compiled:
        return jax.lax.while_loop(going, halve, state)[0]
    # Each call brings a new function, which a compiled loop would compile anew.
    while known(going(state)):
        state = halve(state)
    return state[0]


def _checked_edges(edges: Any) -> Any:
    xp = namespace(edges)
    try:
        angles = xp.asarray(edges, float).ravel()
    except (TypeError, ValueError):
        angles = None
    if angles is None or known(~((angles >= 0) & (angles <= np.float32(np.pi))).all()):
        raise WorkbenchError(f"edges must be polar angles between 0 and pi, got {edges!r}.")
    return xp.sort(angles).clip(0, np.pi)
