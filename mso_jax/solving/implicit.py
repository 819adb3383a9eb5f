"""Gradients through a solution, by the implicit function theorem."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jax.flatten_util import ravel_pytree

from mso_jax import domains
from mso_jax._core import trees
from mso_jax._core.functions import OwnArgs, full_precision
from mso_jax._core.linear import solve_linear
from mso_jax._core.trees import Tree
from mso_jax.solving.problem import Item, Problem
from mso_jax.solving.solution import Solution


def with_implicit_gradients(solution: Solution, problem: Problem, items: Item) -> Solution:
    """The same batch of solutions, with `value` differentiable in everything that F and the domain hold."""
    return dataclasses.replace(solution, value=_attach(solution.value, solution.converged, problem, items.args))


@jax.custom_jvp
def _attach(value: Tree, converged: jax.Array, problem: Problem, own: OwnArgs) -> Tree:
    return value


@_attach.defjvp
def _attach_jvp(primals: Any, tangents: Any) -> tuple[Tree, Tree]:
    value, converged, problem, own = primals
    # A lane that did not converge has no derivative. It borrows a sound lane's numbers, so that no NaN reaches
    # the gradient of a shared argument, and contributes zero.
    source = jnp.where(converged, jnp.arange(converged.size), jnp.argmax(converged))

    def lane(problem: Problem, own: OwnArgs, point: Tree, keep: jax.Array) -> Tree:
        return jax.tree.map(lambda x: jnp.where(keep, x, 0), _root(problem, own, point))

    def batch(problem: Problem, own: OwnArgs) -> Tree:
        own, points = jax.tree.map(lambda x: x[source], (own, value))
        return jax.vmap(lane, (None, 0, 0, 0))(problem, own, points, converged)

    with full_precision():
        change = jax.jvp(batch, (problem, own), tangents[2:])[1]
    return _attach(*primals), change


def _root(problem: Problem, own: OwnArgs, point: Tree) -> Tree:
    """`point`, as the root of an equation that the problem defines."""
    flat, unravel = ravel_pytree(point)
    inwards = jax.lax.stop_gradient(ravel_pytree(domains.map_parts(_off_the_bounds, problem.terms, point))[0])

    def field(z: jax.Array) -> jax.Array:
        return ravel_pytree(problem.operator.field(unravel(z + inwards), own))[0]

    equation = field
    if problem.terms is not None:
        # Any step gives the same root. This one keeps the terms of one size.
        value, slope = jax.jvp(field, (flat,), (flat * jnp.cos(jnp.arange(flat.size, dtype=flat.dtype)),))
        rate = trees.divide(trees.norm(slope) + trees.norm(value), trees.norm(flat))
        step = jax.lax.stop_gradient(jnp.where(rate > 0, 0.25 / rate, 1))

        def equation(z: jax.Array) -> jax.Array:
            """`(z - prox(z - step F)) / step`, in a form that is exactly F where no constraint is active."""
            displaced = z - step * (value := field(z))
            return value + (displaced - ravel_pytree(domains.prox(problem.terms, unravel(displaced), step))[0]) / step

    return unravel(jax.lax.custom_root(equation, flat, lambda _, known: known, solve_linear))


def _off_the_bounds(part: Any, subtree: Tree) -> Tree:
    """A move too small to change F, off any bound. There F may have an infinite slope, as a root has."""

    def leaf(x: jax.Array) -> jax.Array:
        if not isinstance(part, domains.Box | domains.Simplex):
            return jnp.zeros_like(x)
        lower, upper = part.bounds_like(x)
        tiny = trees.epsilon(x) * jnp.abs(x) + float(jnp.finfo(x.dtype).tiny) ** 0.5
        return jnp.where(x <= lower, tiny, 0) - jnp.where(x >= upper, tiny, 0)

    return jax.tree.map(leaf, subtree)
