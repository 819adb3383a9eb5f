"""Feasible sets. A tuple, list or dict of domains is their product, and None leaves its part free."""

from mso_jax.domains.base import Domain
from mso_jax.domains.periodic import Periodic
from mso_jax.domains.products import (
    Domains,
    check,
    diameter,
    from_unit,
    map_parts,
    parts,
    project,
    sample,
    tangent,
    template,
)
from mso_jax.domains.sets import Ball, Box, Simplex, Sphere

__all__ = [
    "Ball",
    "Box",
    "Domain",
    "Domains",
    "Periodic",
    "Simplex",
    "Sphere",
    "check",
    "diameter",
    "from_unit",
    "map_parts",
    "parts",
    "project",
    "sample",
    "tangent",
    "template",
]
