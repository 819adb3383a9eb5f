"""Showing from derivatives that a point is a solution, and how far from it no other can lie.

Near a regular solution, the gradient (or F) follows its linear model. The model is tested at points around the
candidate, at least four times as far out as Newton's correction. If it holds there, Kantorovich's argument puts one
solution, and only one, inside them. Distances are measured by the model itself, so the test does not depend on the
units of the variables or on the size of the domain.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from mso_jax._core import trees
from mso_jax._core.functions import full_precision
from mso_jax.search.space import Space

MAX_HESSIAN = 256
_MARGIN = 4  # the least radius, over the uncertainty of the point
_SHRINKING, _MOST_RADII = 16, 7
_PROBES = 3
_WIDEST_ROUNDING = 0.03  # of the span
_FIRM = 0.2  # of the span: the worst case of what noise does to a solution, several times the usual one
_LEAST_CURVATURE = 400  # roundings: along a valley or a continuum, rounding alone can make it positive


class Verdict(NamedTuple):
    regular: Any  # whether one solution, and no other, lies within `reach`
    polished: Any  # whether the point is as close to it as rounding allows
    refuted: Any  # whether it is no solution at all
    reach: Any  # for each coordinate
    scale: Any  # units in which a further run would be well conditioned
    evals: Any

    @classmethod
    def undecided(cls, x: Any, scale: Any) -> "Verdict":
        no = np.zeros(x.shape[:-1], bool)
        return cls(no, no, no, 0 * scale, scale, no.astype(np.int32))


def most_evals(size: int) -> int:
    """An upper bound on `Verdict.evals`."""
    return size + 8 + 2 * _PROBES * _MOST_RADII if size <= MAX_HESSIAN else size + 8 + _PROBES * _MOST_RADII


def patterns(count: int, size: int, dtype: Any) -> np.ndarray:
    """Fixed directions with entries near 1 in size, along which no problem is likely to be special."""
    random = np.random.default_rng(0)
    return (random.choice([-1, 1], (count, size)) * random.uniform(0.7, 1, (count, size))).astype(dtype)


class _Model(NamedTuple):
    """A move `d`, in spans, changes the whitened residual by `stiffness @ d`; `compliance` is the inverse."""

    stiffness: jax.Array
    compliance: jax.Array
    residual: jax.Array
    noise: Any  # in the residual, beyond what rounding the point explains


def _certify(
    space: Space, x: jax.Array, model: _Model, change_at: Callable[[jax.Array], jax.Array], projects: bool = True
) -> tuple[jax.Array, jax.Array, jax.Array, jax.Array]:
    """Whether the model holds at some radius; whether x is within rounding of its zero; the reach; the probes used."""
    span = space.span(x)
    resolution = space.resolution(x) if projects else trees.epsilon(x) * (jnp.abs(x) + span)
    widths = jnp.abs(model.compliance).sum(axis=1)
    rounding = trees.largest(jnp.abs(model.stiffness) @ (2 * resolution / span) + model.noise)
    correction, longest = trees.largest(model.residual), trees.largest(widths)
    least = _MARGIN * jnp.maximum(correction, rounding)
    close = correction <= jnp.maximum(10 * space.tolerance / longest, 2 * rounding)
    usable = close & (_MARGIN * rounding * longest <= _WIDEST_ROUNDING)
    first, second = patterns(2, space.size, x.dtype)
    directions = np.stack([first, -first, second * x.dtype.type(0.5)])

    def holds(radius: jax.Array, direction: Any) -> jax.Array:
        probe = x + radius * (model.compliance @ direction) * span
        probe = space.project(probe) if projects else probe
        return trees.largest(change_at(probe) - model.stiffness @ ((probe - x) / span)) <= 0.5 * radius * trees.largest(
            direction
        )

    def narrower(carry: tuple[Any, ...]) -> tuple[Any, ...]:
        radius = jnp.maximum(carry[0] / _SHRINKING, least)
        return radius, jax.vmap(holds, (None, 0))(radius, directions).all(), carry[2] + 1

    def undecided(carry: tuple[Any, ...]) -> jax.Array:
        radius, held, tries = carry
        return usable & ~held & (tries < _MOST_RADII) & ((radius > least) | (tries == 0))

    widest = _SHRINKING * jnp.minimum(space.tolerance / longest, 1)
    radius, held, tries = jax.lax.while_loop(undecided, narrower, (widest, jnp.array(False), jnp.int32(0)))
    # Where the function's own noise is far above rounding, probes show nothing, so a firm model must do.
    firm = ~held & close & (trees.largest(jnp.asarray(model.noise)) > 0.9 * rounding) & (rounding * longest <= _FIRM)
    held, radius = held | firm, jnp.where(firm, rounding, radius)
    reach = jnp.maximum(jnp.where(widths > 0, radius * widths, 0.01 * space.tolerance) * span, 8 * resolution)
    return held, correction <= 16 * rounding, jnp.where(held, reach, 0), _PROBES * tries


def _inverse(upper: jax.Array) -> jax.Array:
    return jax.scipy.linalg.solve_triangular(upper, jnp.eye(len(upper), dtype=upper.dtype))


def examine_minimum(f: Callable[[jax.Array], jax.Array], space: Space, x: jax.Array) -> Verdict:
    """Regular means a positive Hessian on the active face, and constraints that stay active around x."""
    span, eye, epsilon = (
        space.span(x),
        jnp.eye(space.size if space.size <= MAX_HESSIAN else 0, dtype=x.dtype),
        trees.epsilon(x),
    )

    def slopes(point: jax.Array) -> tuple[jax.Array, tuple[jax.Array, ...]]:
        value, raw = jax.value_and_grad(f)(point)
        tangent = space.tangent(point, raw) * span
        return tangent, (tangent, raw, value)

    if space.size > MAX_HESSIAN:
        return Verdict.undecided(x, span)
    try:
        hessian, (gradient, raw, value) = jax.jacfwd(slopes, has_aux=True)(x)
    except (TypeError, ValueError, NotImplementedError):  # f has no second derivative that JAX can take
        return Verdict.undecided(x, space.magnitude(x))
    scale = _equally_stiff(space, x, jnp.abs(jnp.diag(hessian)) / span)
    face = jax.vmap(lambda v: space.along_face(x, raw, v))(eye)
    pinned = jnp.diag(face) < 0.01
    with full_precision():
        hessian = face @ jnp.where(pinned[:, None] | pinned[None], 0, hessian * span[None]) @ face
        unit = jnp.where(pinned.all(), 1, trees.largest(hessian))
        hessian = hessian / unit + (eye - face)
        upper = jnp.linalg.cholesky(hessian).T
        compliance = face @ (inverse := _inverse(upper))

        def change_at(probe: jax.Array) -> jax.Array:
            tangent, (_, there, _) = slopes(probe)
            # A constraint that is active only by rounding may hide a continuum that leaves the face.
            released = pinned & (space.tangent(x, raw + 2 * (there - raw)) != 0)
            return jnp.where(released.any(), jnp.inf, ((tangent - gradient) / unit) @ compliance)

        model = _Model(upper @ face, compliance, (gradient / unit) @ compliance, 0)
        held, polished, reach, probes = _certify(space, x, model, change_at)
        clear_face = trees.largest(face @ face - face) < 0.01  # one that is only just active is no projector
    # Each coordinate's curvature, over what is left of it when the others may follow. Pivots alone can miss a valley.
    definite = jnp.all(jnp.diag(hessian) * jnp.sum(inverse**2, axis=1) < 1 / (_LEAST_CURVATURE * epsilon))
    tiny = jnp.all(
        jnp.abs(jnp.sum(compliance * model.residual[None], axis=1)) <= 4 * epsilon * (jnp.abs(x) / span + 0.01)
    )
    # What is left to gain may be lost in the rounding of f, or be all of an f that is zero at its minimum.
    gain = trees.dot(model.residual, model.residual) * unit
    polished |= (gain <= 16 * epsilon * jnp.abs(value)) | (tiny & (jnp.abs(value) <= 2 * gain))
    return Verdict(held & clear_face & definite, polished, jnp.array(False), reach, scale, space.size + 2 + 2 * probes)


def _equally_stiff(space: Space, x: jax.Array, curvatures: jax.Array) -> jax.Array:
    """Units that give each coordinate the curvature that the stiffest has at its own magnitude."""
    magnitude, curvatures = space.magnitude(x), jnp.where(jnp.isfinite(curvatures), curvatures, 0)
    roots = jnp.sqrt(curvatures)
    scale = jnp.where(roots > 0, trees.largest(roots * magnitude) / roots, jnp.inf)
    return jnp.clip(scale, magnitude, space.span(x))


def examine_zero(
    space: Space,
    x: jax.Array,
    residual: jax.Array,
    jacobian: jax.Array,
    residual_at: Callable[[jax.Array], jax.Array],
    noise: jax.Array,
    projects: bool = True,
) -> Verdict:
    """Regular means a Jacobian of full column rank. `noise` is the rounding error in each entry of the residual.

    Probes are projected onto the domain, unless `residual_at` takes any point.
    """
    span = space.span(x)
    if len(residual) < space.size:
        return Verdict.undecided(x, span)._replace(polished=np.True_)
    unit = trees.largest(jacobian * span[None])
    with full_precision():
        basis, upper = jnp.linalg.qr(jacobian * span[None] / unit)
        model = _Model(upper, _inverse(upper), (residual / unit) @ basis, (noise / unit) @ jnp.abs(basis))
        held, _, reach, probes = _certify(
            space, x, model, lambda probe: ((residual_at(probe) - residual) / unit) @ basis, projects
        )
    full_rank = jnp.all(jnp.abs(jnp.diag(upper)) > 10 * trees.epsilon(x) * jnp.abs(upper).max(axis=0))
    return Verdict(held & full_rank, jnp.array(True), jnp.array(False), reach, span, space.size + 1 + probes)
