"""Applications, built on the searches and the learned operator."""

from mso_jax.apps.cuts import max_cut, max_cut_family
from mso_jax.apps.sparse import sparse_family, sparse_recovery

__all__ = ["max_cut", "max_cut_family", "sparse_family", "sparse_recovery"]
