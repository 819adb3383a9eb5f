"""Inverse kinematics of a robot arm: a family with up to eight solutions a task."""

import functools

import jax
import jax.numpy as jnp
import numpy as np

from mso_jax.domains import Periodic
from mso_jax.learned.family import Family
from mso_jax.search.objectives import least_squares

# Denavit-Hartenberg parameters (d, a, alpha) of each joint, in metres and degrees.
UR5 = ((0.089159, 0, 90), (0, -0.425, 0), (0, -0.39225, 0), (0.10915, 0, 90), (0.09465, 0, -90), (0.0823, 0, 0))


def arm_pose(angles: jax.Array, joints: tuple[tuple[float, float, float], ...] = UR5) -> jax.Array:
    """The rows are the tool's three axes and its position."""
    (x, y, z), position = jnp.eye(3, dtype=angles.dtype), jnp.zeros(3, angles.dtype)
    for cos, sin, (d, a, alpha) in zip(jnp.cos(angles), jnp.sin(angles), joints):
        twist_cos, twist_sin = (round(float(f(np.radians(alpha))), 15) for f in (np.cos, np.sin))
        x, y = cos * x + sin * y, cos * y - sin * x
        position = position + d * z + a * x
        y, z = twist_cos * y + twist_sin * z, twist_cos * z - twist_sin * y
    return jnp.stack([x, y, z, position])


@functools.cache
def arm(joints: tuple[tuple[float, float, float], ...] = UR5) -> Family:
    """The joint angles that give a pose, for the poses of uniform angles. The default is Universal Robots' UR5."""
    domain = Periodic(np.full(len(joints), -np.pi), np.pi)
    return Family(
        least_squares(lambda angles, pose: arm_pose(angles, joints) - pose),
        domain,
        lambda key: arm_pose(domain.sample(key), joints),
        name="arm",
        settings={"joints": joints},
    )
