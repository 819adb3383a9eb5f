"""Feasible sets and penalties. A tuple, list or dict of them has one for each part of a point; None leaves it free."""

from mso_jax.domains.base import Domain, Penalty
from mso_jax.domains.penalties import L1, Entropy, GroupL2
from mso_jax.domains.periodic import Periodic
from mso_jax.domains.products import (
    Domains,
    Terms,
    check,
    combine,
    diameter,
    fits,
    from_unit,
    has_penalty,
    map_parts,
    matcher,
    parts,
    project,
    prox,
    sample,
    shrink,
    tangent,
    template,
    usable_steps,
)
from mso_jax.domains.sets import Ball, Box, Simplex, Sphere

__all__ = [
    "L1",
    "Ball",
    "Box",
    "Domain",
    "Domains",
    "Entropy",
    "GroupL2",
    "Penalty",
    "Periodic",
    "Simplex",
    "Sphere",
    "Terms",
    "check",
    "combine",
    "diameter",
    "fits",
    "from_unit",
    "has_penalty",
    "map_parts",
    "matcher",
    "parts",
    "project",
    "prox",
    "sample",
    "shrink",
    "tangent",
    "template",
    "usable_steps",
]
