"""Estimates of L and rho, and the methods whose conditions they meet."""

import dataclasses
import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
from jax.flatten_util import ravel_pytree

from mso_jax import domains
from mso_jax._core import trees
from mso_jax._core.functions import BoundFunction
from mso_jax._core.trees import Tree
from mso_jax.domains import Domains
from mso_jax.engine.compiling import tuned_jit
from mso_jax.minmax.bounds import n_step_sizes
from mso_jax.minmax.operators import Operator
from mso_jax.solving.solution import Solution

_POWER_STEPS = 30
_REFINED, _REFINE_STEPS = 32, 300
_SAMPLE_NUMBERS = 2**22


@dataclasses.dataclass(frozen=True)
class Diagnosis:
    """Estimates from samples: the true L may be larger, and the true rho smaller. `print` it.

    Attributes:
        lipschitz: The largest norm of F's Jacobian found.
        rho: The least `<v, z - z*> / |v|^2` found, over v in F(z) plus the normal cone; it may be -inf.
        residual: At the point that was given as the solution.
        convex: Whether the constraints are convex, which every guarantee needs.
        methods: For each method whose condition the estimates meet, a call with suitable settings.
    """

    lipschitz: float
    rho: float
    residual: float
    convex: bool
    methods: dict[str, str]

    def __str__(self) -> str:
        lines = [f"L = {self.lipschitz:.4g}, rho = {self.rho:.4g}, rho L = {self.rho * self.lipschitz:.4g} (estimates)"]
        if self.methods:
            lines += ["These estimates meet the conditions of:", *(f"  {call}" for call in self.methods.values())]
        elif self.convex:
            lines.append(
                "No guarantee covers rho L <= -1. Try a smaller region; auto_eg() and mdeg often still converge."
            )
        else:
            lines.append("No guarantee covers a sphere, which is not convex. auto_eg() and mdeg often still converge.")
        return "\n".join(lines)


def diagnose(
    F: Operator,
    solution: Solution | Tree,
    region: Domains,
    key: jax.Array,
    args: tuple[Any, ...] = (),
    domain: Domains = None,
    samples: int = 4096,
) -> Diagnosis:
    """Estimates L and the weak Minty constant rho over a region around a solution.

    Args:
        F: The operator, which must be differentiable.
        solution: A solution z*, or the result of `solve`.
        region: A bounded domain to sample. It is no constraint.
        key: A random key.
        args: Further arguments of F.
        domain: The problem's constraints, if it has any. rho then accounts for their normal cone.
        samples: Points to draw, before the worst of them are refined.
    """
    center = trees.as_floats(solution.value if isinstance(solution, Solution) else solution, "solution")
    domains.template(region)
    domains.check(region, center)
    domains.check(domain, center)
    count = max(_REFINED, min(samples, _SAMPLE_NUMBERS // trees.size(center)))
    operator = BoundFunction.of(F, args, "F", center)
    lipschitz, rho, residual, radius = map(float, _estimate(operator, center, region, domain, key, count))
    if not residual <= 1e-3 * lipschitz * radius:
        raise ValueError(
            f"solution is not a solution: its residual is {residual:.3g}. rho is defined around one; "
            "find it first with solve(F, z0) or find_equilibria."
        )
    # F at the sampled points is known only to about the solution's own error.
    rho = 0.0 if -math.sqrt(trees.epsilon(center)) < rho * lipschitz < 0 else rho
    convex = all(part is None or part.convex for part in domains.parts(domain))
    methods = _covered(lipschitz, rho, domain is not None) if convex and lipschitz > 0 else {}
    return Diagnosis(lipschitz, rho, residual, convex, methods)


def _covered(lipschitz: float, rho: float, constrained: bool) -> dict[str, str]:
    methods = {}
    if rho >= 0:
        methods["extragradient"] = f"extragradient({0.7 / lipschitz:.4g})"
    rho = min(rho, 0.0)
    if rho * lipschitz > -0.5:
        (step,) = n_step_sizes(rho, lipschitz)
        methods["eg_plus"] = f"eg_plus({step:.4g}, {rho + step / (1 + step * lipschitz):.4g})"
        methods["adaptive_eg_plus"] = f"adaptive_eg_plus({step:.4g}, rho={rho:.4g})"
    if rho * lipschitz > (-0.5 if constrained else -0.63):
        steps = n_step_sizes(rho, lipschitz)
        listed = f"[{steps[0]:.6g}] * {len(steps)}" if len(steps) > 2 else f"[{', '.join(f'{s:.6g}' for s in steps)}]"
        methods["n_step_eg"] = f"n_step_eg({listed}, rho={rho:.4g})"
    if rho * lipschitz > -1:
        methods["proximal_eg"] = f"proximal_eg({(1 / lipschitz - rho) / 2:.4g}, rho={rho:.4g})"
    return methods


def _worst_ratio(value: Tree, normal: Tree, offset: Tree) -> jax.Array:
    """The least `<v, offset> / |v|^2` over `v = value + t normal`, t >= 0."""
    a, b = trees.dot(value, offset), trees.dot(normal, offset)
    c, d, e = trees.dot(value, value), trees.dot(value, normal), trees.dot(normal, normal)
    # (a + b t) / (c + 2 d t + e t^2) is stationary at the roots of a quadratic.
    root = jnp.sqrt(jnp.maximum((a * e) ** 2 + b * e * (b * c - 2 * a * d), 0))
    stationary = jnp.stack(
        [trees.divide(-a * e + root, b * e), trees.divide(-a * e - root, b * e), trees.divide(-d, e)]
    )

    def ratio(t: jax.Array) -> jax.Array:
        v = trees.add_scaled(value, t, normal)
        # Where v vanishes, at another solution, the ratio is rounding noise.
        noise = 8 * trees.epsilon(value) * (jnp.sqrt(c) + t * jnp.sqrt(e))
        along = trees.dot(v, offset)
        along = jnp.where(jnp.abs(along) > noise * trees.norm(offset), along, 0)
        return jnp.where(trees.norm(v) > 100 * noise, along / trees.dot(v, v), jnp.inf)

    return jnp.min(jax.vmap(ratio)(jnp.maximum(jnp.append(stationary, 0), 0)))


@functools.partial(tuned_jit, static_argnums=5)
def _estimate(
    operator: BoundFunction, center: Tree, region: Domains, domain: Domains, key: jax.Array, count: int
) -> Any:
    flat_center, unravel = ravel_pytree(center)
    sample_key, direction_key, refine_key = jax.random.split(key, 3)

    def inside(z: jax.Array) -> Tree:
        return domains.project(domain, domains.project(region, unravel(z)))

    def slope(z: jax.Array, direction: jax.Array) -> jax.Array:
        _, forward = jax.linearize(lambda x: ravel_pytree(operator.field(unravel(x)))[0], ravel_pytree(inside(z))[0])
        backward = jax.linear_transpose(forward, z)

        def power(_: int, v: jax.Array) -> jax.Array:
            image = forward(v)
            (v,) = backward(trees.divide(image, trees.norm(image)))
            return trees.divide(v, trees.norm(v))

        return trees.norm(forward(jax.lax.fori_loop(0, _POWER_STEPS, power, direction)))

    def ratio(z: jax.Array) -> jax.Array:
        point = inside(z)
        # The way back to z, less its tangent part, is a normal of the domain at the point.
        outward = jax.tree.map(jnp.subtract, unravel(z), point)
        normal = jax.tree.map(jnp.add, outward, domains.tangent(domain, point, jax.tree.map(jnp.negative, outward)))
        normal = jax.tree.map(lambda n: jnp.where(trees.norm(normal) > 1e-3 * radius, n, 0), normal)
        offset = jax.tree.map(jnp.subtract, point, center)
        far_enough = trees.norm(offset) > 0.01 * radius
        found = _worst_ratio(operator.field(point), normal, offset)
        return jnp.where(far_enough & ~jnp.isnan(found), found, jnp.inf)

    def ratio_without_normal(z: jax.Array) -> jax.Array:
        value = operator.field(inside(z))
        return trees.dot(value, jax.tree.map(jnp.subtract, inside(z), center)) / trees.dot(value, value)

    def draw(key: jax.Array) -> jax.Array:
        cube = unravel(jax.random.uniform(key, flat_center.shape, flat_center.dtype))
        return ravel_pytree(domains.from_unit(region, cube))[0]

    points = jax.vmap(draw)(jax.random.split(sample_key, count))
    middle, spread = points.mean(0), points.std(0)
    radius = trees.norm(spread)
    # Stretched samples are projected back, so faces and corners, where extremes lie, are sampled too.
    points = middle + (points - middle) * jnp.linspace(1, 2, count, dtype=points.dtype)[:, None]
    directions = jax.random.normal(direction_key, points.shape, points.dtype)
    lipschitz = jnp.nanmax(jax.vmap(slope)(points, directions))

    # In many dimensions the worst ratio is far from any sample, so descend on it from the worst ones.
    def refine(z: jax.Array, key: jax.Array) -> jax.Array:
        def step(i: jax.Array, carry: tuple[jax.Array, ...]) -> tuple[jax.Array, ...]:
            z, best, length = carry
            downhill = -jnp.nan_to_num(jax.grad(ratio_without_normal)(z))
            noise = jax.random.normal(jax.random.fold_in(key, i), z.shape, z.dtype)
            direction = jnp.where((i % 4 > 0) & (trees.norm(downhill) > 0), downhill, noise)
            trial = z + length * radius * direction / trees.norm(direction)
            found = ratio(trial)
            better = found < best
            return jnp.where(better, trial, z), jnp.minimum(found, best), length * jnp.where(better, 1.5, 0.85)

        return jax.lax.fori_loop(0, _REFINE_STEPS, step, (z, ratio(z), jnp.asarray(0.1, z.dtype)))[1]

    worst = points[jnp.argsort(jax.vmap(ratio)(points))[:_REFINED]]
    rho = jnp.min(jax.vmap(refine)(worst, jax.random.split(refine_key, _REFINED)))
    residual = trees.norm(domains.tangent(domain, center, operator.field(center)))
    return lipschitz, rho, residual, radius
