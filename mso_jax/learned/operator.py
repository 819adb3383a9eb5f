"""A trained operator: rolling it out, saving it and loading it."""

import dataclasses
import functools
import json
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.sharding import Mesh

from mso_jax import domains
from mso_jax._core import trees
from mso_jax._core.trees import Tree
from mso_jax.engine.compiling import is_eager, tuned_jit
from mso_jax.learned import polishing, storage
from mso_jax.learned.family import Family
from mso_jax.learned.network import Architecture, Model, NetworkFactory, ProxNetwork, skeleton
from mso_jax.learned.rollout import Rollout, roll_out
from mso_jax.learned.signature import Signature
from mso_jax.learned.solved import Score
from mso_jax.learned.storage import PathLike
from mso_jax.search.entries import SPACING
from mso_jax.search.found import Equilibria, Minima

_STARTS = 1000
_STARTS_PER_ROW, _LEAST_STARTS = 8, 64  # for a result of fixed size
_STRETCHES = 1, 2, 6  # of starts from the middle, before they are projected: inside, near faces, at corners
_ERRORS_IN_A_CLUSTER = 10  # median errors; ends that stray farther are rare enough to polish apart
_LEAST_RADIUS = SPACING / 10  # finer clusters would fill a list of fixed size with copies


@functools.partial(
    jax.tree_util.register_dataclass,
    data_fields=["weights", "losses", "signature"],
    meta_fields=["family", "architecture", "proximal_weight", "factory", "score"],
)
@dataclasses.dataclass(frozen=True, repr=False)
class ProxOperator:
    """A learned proximal operator, from `train_prox` or `load_prox`. It is a pytree.

    Attributes:
        family: The problems that it was trained on.
        architecture: The network's sizes.
        proximal_weight: lam in `argmin_y f(y) + lam |y - x|^2 / 2`; None if it learned from solved tasks.
        weights: The network's `nnx.State`.
        losses: The training loss at each step.
        factory: The `network=` that it was trained with.
        signature: For a family with no name, a few of its values, by which `load_prox` knows it.
        score: How it did on unseen tasks when training ended: `.reached` and `.error`. None if it was not scored.
    """

    family: Family
    architecture: Architecture
    proximal_weight: float | None
    weights: Any
    losses: Any
    factory: NetworkFactory | None = None
    signature: Signature | None = None
    score: Score | None = None

    def __repr__(self) -> str:
        weight = "from solved tasks" if self.proximal_weight is None else f"lam={self.proximal_weight:.3g}"
        sizes = f"{trees.size(self.weights)} weights, {len(self.losses)} steps"
        score = "" if self.score is None else f"; {self.score}"
        return f"ProxOperator({self.family.name or 'unnamed family'}, {weight}, {sizes}{score})"

    @property
    def model(self) -> Model:
        return Model(self.family, self.architecture, self.factory, self.weights)

    def network(self) -> ProxNetwork:
        return self.model.network()

    def rollout(
        self, x0: Tree, task: Tree, steps: int = 5, *, mesh: Mesh | None = None, bfloat16: bool = False
    ) -> Tree:
        """Applies the operator `steps` times to each start, projecting onto the domain after each step.

        Works under `jit` and `vmap`.

        Args:
            x0: Starts along a leading axis.
            task: One task, or its observed part if the family has `observe`.
            steps: How many times to apply the operator.
            mesh: Devices to split the starts over. None is the mesh that they already lie on, if any.
            bfloat16: Whether the blocks multiply in bfloat16, which is faster on hardware that has it.
        """
        return roll_out(self.model, x0, task, Rollout(steps, bfloat16=bfloat16, mesh=mesh))

    def trajectory(self, x0: Tree, task: Tree, steps: int = 5) -> Tree:
        """As `rollout`, but with every point on the way, in shape (n, steps + 1, ...)."""
        return roll_out(self.model, x0, task, Rollout(steps, keep_path=True))

    def find_minima(
        self,
        task: Tree,
        key: jax.Array,
        *,
        size: int | None = None,
        starts: int | None = None,
        steps: int = 5,
        polish: bool | None = None,
    ) -> Minima:
        """The distinct minima of one task: a rollout from uniform starts, then merging and polishing.

        `complete` is False, because a network gives no sign of a solution that it misses; `score` says how often.

        Args:
            task: A whole task, or with `polish=False` only its observed part.
            key: A random key.
            size: Fixes the result's shape, as for `mso.find_minima`. It then works under `jit` and `vmap`.
            starts: How many starts to roll out. None is 1,000, or with `size` 8 for each row and at least 64.
            steps: The length of the rollout.
            polish: Whether to descend on the objective and verify each minimum. Without it, points are
                clusters of the rollout, ranked by `shares`, and their values are NaN. None polishes if
                the task is whole.
        """
        if self.family.is_game:
            raise TypeError("this operator is for a family of games; use find_equilibria")
        task = trees.lists_as_arrays(task)
        if polish is None:
            polish = self.family.observe is None or not self._is_observed_part(task)
        ends = self._ends(self.family.observed(task) if polish else task, key, size, starts, steps)
        if polish:
            return polishing.polish(self.family, ends, task, key, size, self._cluster_radius)
        return polishing.merge(self.family, ends, size, self._cluster_radius)

    def find_equilibria(
        self, task: Tree, key: jax.Array, *, size: int | None = None, starts: int | None = None, steps: int = 5
    ) -> Equilibria:
        """As `find_minima`, for a `Family.of_game`: the distinct, polished and verified equilibria of one task."""
        if not self.family.is_game:
            raise TypeError("this operator is for a family of objectives; use find_minima, or train a Family.of_game")
        task = trees.lists_as_arrays(task)
        ends = self._ends(self.family.observed(task), key, size, starts, steps)
        return polishing.polish(self.family, ends, task, key, size, self._cluster_radius)

    @property
    def _cluster_radius(self) -> float:
        """An operator that is known to be accurate can tell nearer solutions apart."""
        if self.score is None:
            return SPACING
        return float(np.clip(_ERRORS_IN_A_CLUSTER * self.score.error, _LEAST_RADIUS, SPACING))

    def _ends(self, observed: Tree, key: jax.Array, size: int | None, starts: int | None, steps: int) -> Tree:
        if size is None and not is_eager():
            raise ValueError("under jit or vmap, give size=: the most solutions to list")
        for name, count in {"size": size, "starts": starts}.items():
            if count is not None and not (isinstance(count, int | np.integer) and count >= 1):
                raise ValueError(f"{name} must be a positive Python integer, got {count!r}")
        starts = starts or (_STARTS if size is None else max(_LEAST_STARTS, _STARTS_PER_ROW * size))
        return self.rollout(_starts(self.family, key, starts), observed, steps)

    def _is_observed_part(self, task: Tree) -> bool:
        return tuple(map(np.shape, jax.tree.leaves(task))) == self.architecture.task_shapes and not _is_whole(
            self.family, task
        )

    def header(self) -> dict[str, Any]:
        return {
            "family": self.family.name,
            "settings": dict(self.family.settings),
            "domain": _domain_kinds(self.family),
            "architecture": self.architecture._asdict(),
            "proximal_weight": self.proximal_weight,
            "score": self.score and dataclasses.asdict(self.score),
            "task_layout": self.signature and self.signature.layout,
        }

    def tensors(self) -> dict[str, np.ndarray]:
        bounds = np.stack([self.family.space.center, self.family.space.extent])
        weights = storage.named("network", nnx.to_pure_dict(self.weights))
        return {
            **weights,
            **storage.named("signature", self.signature),
            "losses": np.asarray(self.losses),
            "bounds": bounds,
        }

    def save(self, path: PathLike) -> None:
        """Writes the operator to one file, atomically."""
        storage.write(path, self.header(), self.tensors())


def _is_whole(family: Family, task: Tree) -> bool:
    """Whether `task` is shaped like a sampled one, as when `observe` changes values but no shape."""
    return family.sample_task is not None and trees.describe(family.task_form()) == trees.describe(task)


@functools.partial(tuned_jit, static_argnums=(0, 2))
def _starts(family: Family, key: jax.Array, count: int) -> Tree:
    """Uniform starts. A game gets some on its faces and corners, where equilibria lie and few others come near."""
    space, points = family.space, domains.sample(family.domain, key, count)
    if not family.is_game:
        return points
    flat, middle = space.flatten(points), space.project(space.center)[None]
    stretch = np.resize(np.array(_STRETCHES, space.dtype), count)[:, None]
    return space.unflatten(jax.vmap(space.project)(middle + stretch * (flat - middle)))


def _domain_kinds(family: Family) -> list[str]:
    return [f"{type(part).__name__}{list(part.shape)}" for part in domains.parts(family.domain) if part is not None]


def _saved_signature(header: dict[str, Any], tensors: dict[str, np.ndarray]) -> Signature | None:
    if header.get("task_layout") is None:
        return None
    count = sum(name.startswith("signature/leaves/") for name in tensors)
    leaves = [tensors[f"signature/leaves/{number}"] for number in range(count)]
    points, values, observed = (tensors[f"signature/{name}"] for name in ("points", "values", "observed"))
    return Signature(leaves, points, values, observed, header["task_layout"])


def _difference(family: Family, header: dict[str, Any], tensors: dict[str, np.ndarray]) -> str | None:
    """How the family in a file differs from this one, if it does."""
    if header["family"] != family.name:
        return f"{header['family']!r}, not {family.name!r}"
    settings = json.loads(json.dumps(dict(family.settings)))
    for name in sorted({*settings, *header["settings"]}):
        if header["settings"].get(name) != settings.get(name):
            return f"its {name} is {header['settings'].get(name)}, not {settings.get(name)}"
    if header["domain"] != _domain_kinds(family):
        return f"its domain is {header['domain']}, not {_domain_kinds(family)}"
    if np.any(np.abs(tensors["bounds"] - [family.space.center, family.space.extent]) > 1e-5 * family.space.extent):
        return f"its domain has other bounds than {family.domain}"
    if family.sample_task is not None and family.encoder is None:
        shapes = header["architecture"]["task_shapes"]
        example = jax.eval_shape(lambda task: family.observed(task), family.task_form())
        if [list(leaf.shape) for leaf in jax.tree.leaves(example)] != shapes:
            return f"its tasks have shapes {shapes}, not {trees.describe(example)}"
    signature = _saved_signature(header, tensors)
    return None if signature is None else signature.difference(family)


def from_file(
    path: PathLike,
    header: dict[str, Any],
    tensors: dict[str, np.ndarray],
    family: Family,
    factory: NetworkFactory | None = None,
) -> ProxOperator:
    """The operator in a file that has been read, checked against `family`."""
    if difference := _difference(family, header, tensors):
        raise ValueError(f"{path} was trained for another family: {difference}")
    saved = header["architecture"]
    architecture = Architecture(**{**saved, "task_shapes": tuple(map(tuple, saved["task_shapes"]))})
    if (architecture.width == 0) == (factory is None):
        raise ValueError(f"{path} was trained {'with' if factory is None else 'without'} network=; pass the same")
    shapes = skeleton(family, architecture, factory)[1]
    arrays = storage.restore("network", nnx.to_pure_dict(shapes), tensors, path)
    weights = jax.tree.unflatten(jax.tree.structure(shapes), jax.tree.leaves(arrays))
    losses, signature = jnp.asarray(tensors["losses"]), _saved_signature(header, tensors)
    score = Score(**header["score"]) if header.get("score") else None
    return ProxOperator(family, architecture, header["proximal_weight"], weights, losses, factory, signature, score)


def load_prox(path: PathLike, family: Family, *, network: NetworkFactory | None = None) -> ProxOperator:
    """Opens a saved operator or a training checkpoint. The file holds no code, so pass its family and any `network`.

    Raises:
        ValueError: If the file is damaged, was made for another family, or has a newer format.
    """
    return from_file(path, *storage.read(path), family, network)
