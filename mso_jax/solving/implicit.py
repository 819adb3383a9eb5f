"""Gradients through a solution, by the implicit function theorem."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.flatten_util import ravel_pytree

from mso_jax import domains
from mso_jax._core import trees
from mso_jax._core.functions import full_precision
from mso_jax._core.linear import solve_linear
from mso_jax._core.trees import Tree
from mso_jax.solving.program import Item, SolveProgram
from mso_jax.solving.solution import Solution, Status


def with_implicit_gradients(solution: Solution, program: SolveProgram, items: Item) -> Solution:
    """The same batch of solutions, with `value` differentiable in everything that F and the domain hold."""

    def parts(point: Tree, own_args: Any, displaced: Tree) -> tuple[Tree, Tree]:
        return program.operator.field(point, own_args), domains.project(program.domain(point), displaced)

    point, own_args = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape[1:], x.dtype), (solution.value, items.args))
    # Tracing turns `args`, the domain's bounds and closed-over values alike into explicit constants.
    traced, shapes = jax.make_jaxpr(parts, return_shape=True)(point, own_args, point)
    structure = jax.tree.structure(shapes)

    def evaluate(constants: Any, *inputs: Any) -> Any:
        return jax.tree.unflatten(structure, jax.core.eval_jaxpr(traced.jaxpr, constants, *jax.tree.leaves(inputs)))

    constrained = program.domain(point) is not None
    value = _attach(evaluate, constrained, solution.value, solution.status, list(traced.consts), items.args)
    return dataclasses.replace(solution, value=value)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0, 1))
def _attach(evaluate: Any, constrained: bool, value: Tree, status: jax.Array, constants: Any, own: Any) -> Tree:
    return value


@_attach.defjvp
def _attach_jvp(evaluate: Any, constrained: bool, primals: Any, tangents: Any) -> tuple[Tree, Tree]:
    value, status, constants, own = primals
    # A lane that blew up has no derivative. It borrows a sound lane's numbers, so that no NaN reaches
    # the gradient of a shared argument, and contributes zero.
    sound = (status != int(Status.NOT_FINITE)) & (status != int(Status.DIVERGED))
    source = jnp.where(sound, jnp.arange(sound.size), jnp.argmax(sound))

    def lane(constants: Any, own: Any, point: Tree, keep: jax.Array) -> Tree:
        moved = _root(functools.partial(evaluate, constants), own, point, constrained)
        return jax.tree.map(lambda x: jnp.where(keep, x, 0), moved)

    def batch(constants: Any, own: Any) -> Tree:
        own, points = jax.tree.map(lambda x: x[source], (own, value))
        return jax.vmap(lane, (None, 0, 0, 0))(constants, own, points, sound)

    with full_precision():
        change = jax.jvp(batch, (constants, own), tangents[2:])[1]
    return _attach(evaluate, constrained, *primals), change


def _root(evaluate: Callable[..., Any], own: Any, point: Tree, constrained: bool) -> Tree:
    """`point`, as the root of an equation that `evaluate` defines."""
    flat, unravel = ravel_pytree(point)

    def field(z: jax.Array) -> jax.Array:
        return ravel_pytree(evaluate(unravel(z), own, point)[0])[0]

    equation = field
    if constrained:
        # Any step gives the same root of z - P(z - step F). This one keeps the two terms of one size.
        value, slope = jax.jvp(field, (flat,), (jnp.cos(jnp.arange(flat.size, dtype=flat.dtype)),))
        rate = trees.norm(slope) / flat.size**0.5 + trees.divide(trees.norm(value), trees.norm(flat))
        step = jax.lax.stop_gradient(jnp.where(rate > 0, 0.25 / rate, 1))

        def equation(z: jax.Array) -> jax.Array:
            return z - ravel_pytree(evaluate(point, own, unravel(z - step * field(z)))[1])[0]

    return unravel(jax.lax.custom_root(equation, flat, lambda _, known: known, solve_linear))
