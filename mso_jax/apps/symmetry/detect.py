"""From a shape to its verified planes and axes."""

import dataclasses
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

import numpy as np

from mso_jax._core.checks import check_between
from mso_jax.apps.symmetry import proposals
from mso_jax.apps.symmetry.family import shipped_operator, task_of
from mso_jax.apps.symmetry.proposals import through_centroid
from mso_jax.apps.symmetry.shape import Shape, spread_directions
from mso_jax.apps.symmetry.verify import Judge, distinct

if TYPE_CHECKING:
    from mso_jax.learned.operator import ProxOperator

DEFAULT_TOLERANCE = 0.003
_COARSEST_CLOUD = 0.1
_MIN_POINTS = 30


class Plane(NamedTuple):
    """`normal . p = offset`. 99.8% of the reflected surface is within `error` x the shape's size of the surface."""

    normal: np.ndarray
    offset: float
    error: float


class Axis(NamedTuple):
    """A line such that every plane through it is a mirror plane."""

    point: np.ndarray
    direction: np.ndarray


@dataclasses.dataclass(frozen=True)
class Symmetry:
    """A shape's mirror symmetry, in the coordinates that it was given in.

    Attributes:
        planes: The mirror planes that contain no listed axis, the most exact first.
        axes: The axis of revolution, if there is one.
        sphere: The centre, if every plane through one point is a mirror plane. Nothing else is then listed.
        tolerance: The tolerance that was used, as a share of `size`.
        size: The diagonal of the shape's oriented bounding box.
    """

    planes: list[Plane]
    axes: list[Axis]
    sphere: np.ndarray | None
    tolerance: float
    size: float

    def as_dict(self) -> dict[str, Any]:
        """The same in plain lists and numbers, for JSON."""

        def plain(record: Any) -> dict[str, Any]:
            return {name: np.asarray(value).tolist() for name, value in record._asdict().items()}

        sphere = None if self.sphere is None else {"center": self.sphere.tolist()}
        listed = {"planes": list(map(plain, self.planes)), "axes": list(map(plain, self.axes))}
        return {**listed, "sphere": sphere, "tolerance": self.tolerance, "size": self.size}


def find_symmetry(
    vertices: Any,
    faces: Any = None,
    *,
    tolerance: float | None = None,
    method: "Literal['search', 'learned'] | ProxOperator" = "search",
) -> Symmetry:
    """Every mirror plane of a mesh or point cloud, each verified against the exact surface.

    Args:
        vertices: (n, 3) coordinates.
        faces: (m, 3) vertex numbers, or None for a point cloud.
        tolerance: How close to the surface 99.8% of its reflection must land, as a share of the shape's size.
            None is 0.003, or for a point cloud what the spacing of its points allows.
        method: Where proposals come from: descent and the principal axes, the shipped learned operator, or
            one from `train_symmetry`.
    """
    if isinstance(method, str) and method not in ("search", "learned"):
        raise ValueError(f"method must be 'search', 'learned' or a trained operator, got {method!r}")
    shape = Shape(vertices, faces)
    tolerance = _default_tolerance(shape) if tolerance is None else tolerance
    check_between("tolerance", tolerance, 0, 0.5)
    judge, size = Judge(shape, tolerance * shape.size), shape.size * shape.radius
    if all(np.isfinite(judge.error(plane)) for plane in through_centroid(spread_directions(24))):
        return Symmetry([], [], shape.point_to_file(np.zeros(3)), tolerance, size)

    task, findings = task_of(shape), _Findings(judge)
    if isinstance(method, str) and method == "search":
        rough = proposals.by_descent(task)
        # A mirror plane's normal is a principal axis, or lies between two whose moments are equal.
        for axis, (low, high) in ((0, shape.moments[1:]), (2, shape.moments[:2])):
            if high - low < 2 * (judge.tolerance + 0.01) * high**0.5:
                findings.scan(np.zeros(3), np.eye(3)[axis])
        findings.consider(through_centroid(np.eye(3)))
    else:
        rough = proposals.by_rollout(task, shipped_operator() if isinstance(method, str) else method)
    findings.consider(proposals.promising(rough, task, judge.tolerance))
    findings.complete()

    planes = []
    for row, error in sorted(findings.verified(), key=lambda pair: pair[1]):
        normal = _signed(shape.to_file(row[:3]))
        planes.append(Plane(normal, float(normal @ shape.point_to_file(row[3] * row[:3])), error / shape.size))
    axes = [Axis(shape.point_to_file(point), _signed(shape.to_file(direction))) for point, direction in findings.axes]
    return Symmetry(planes, axes, None, tolerance, size)


def _default_tolerance(shape: Shape) -> float:
    if shape.is_mesh:
        return DEFAULT_TOLERANCE
    count = len(shape.corners)
    if count < _MIN_POINTS or (spacing := shape.spacing_tolerance() / shape.size) > _COARSEST_CLOUD:
        raise ValueError(
            f"{count} points are too few to show a surface; give a tolerance to test the points themselves"
        )
    return max(DEFAULT_TOLERANCE, spacing)


def _signed(direction: np.ndarray) -> np.ndarray:
    return direction * np.sign(direction[np.abs(direction).round(6).argmax()]) + 0.0


class _Findings:
    """The planes and axes verified so far, in the shape's own coordinates."""

    def __init__(self, judge: Judge) -> None:
        self._judge, self._tried = judge, np.zeros((0, 4))
        self._errors: list[float] = []
        self._scanned: list[np.ndarray] = []
        self.axes: list[Axis] = []

    def _off_axes(self, planes: np.ndarray) -> np.ndarray:
        """Beside an axis of revolution, only the plane across it can be a mirror."""
        return np.array([all(abs(plane[:3] @ axis.direction) > 0.5 for axis in self.axes) for plane in planes], bool)

    def verified(self) -> list[tuple[np.ndarray, float]]:
        keep = np.isfinite(self._errors) & self._off_axes(self._tried)
        return list(zip(self._tried[keep], np.array(self._errors)[keep].tolist()))

    def _passed(self) -> np.ndarray:
        return self._tried[np.isfinite(self._errors)]

    def _verify(self, polished: np.ndarray) -> None:
        planes = distinct(polished[self._off_axes(polished)], self._judge.resolution, self._passed())
        self._tried = np.vstack([self._tried, planes])
        self._errors += map(self._judge.error, planes)

    def consider(self, rough: np.ndarray) -> None:
        rough = rough[self._off_axes(rough)]
        self._verify(self._judge.polish(distinct(rough, 2 * self._judge.resolution, self._passed())))

    def scan(self, point: np.ndarray, direction: np.ndarray) -> None:
        if self.axes or any(abs(direction @ done) > 0.9999 for done in self._scanned):
            return
        self._scanned.append(direction)
        if (candidates := self._judge.around(point, direction)) is None:
            self.axes.append(Axis(point, direction))
        else:
            self._verify(candidates)

    def complete(self) -> None:
        """Uses the group structure: many planes through one line hint at more, and mirrors map mirrors to mirrors."""
        planes = self._passed()
        crossings = np.cross(planes[:20, None, :3], planes[:20, :3]).reshape(-1, 3)
        crossings = crossings[np.linalg.norm(crossings, axis=1) > 0.3]
        if len(crossings):
            holds = np.abs(crossings @ planes[:, :3].T) < 2 * self._judge.resolution
            if len(fan := planes[holds[holds.sum(axis=1).argmax()]]) > 5:
                direction = np.linalg.svd(fan[:, :3])[2][2]
                self.scan(np.linalg.lstsq(np.vstack([fan[:, :3], direction]), np.append(fan[:, 3], 0))[0], direction)
        for _ in range(2):
            planes = np.array([row for row, _ in self.verified()]).reshape(-1, 4)[:20]
            images = planes - 2 * (planes[:, :3] @ planes[:, :3].T)[..., None] * planes[:, None]
            self.consider(distinct(images.reshape(-1, 4), 2 * self._judge.resolution, self._tried)[:60])
