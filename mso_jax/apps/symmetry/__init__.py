"""The mirror planes of a mesh or point cloud. Needs the `symmetry` extra."""

from mso_jax.apps.symmetry.detect import Axis, Miss, Plane, Symmetry, find_symmetry
from mso_jax.apps.symmetry.family import symmetry_family, train_symmetry
from mso_jax.apps.symmetry.files import load_shape

__all__ = ["Axis", "Miss", "Plane", "Symmetry", "find_symmetry", "load_shape", "symmetry_family", "train_symmetry"]
