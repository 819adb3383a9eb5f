"""From a shape to its verified planes and axes."""

import dataclasses
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

import numpy as np

from mso_jax._core.checks import check_between
from mso_jax.apps.symmetry import misses, proposals
from mso_jax.apps.symmetry.family import shipped_operator, task_of
from mso_jax.apps.symmetry.proposals import through_centroid
from mso_jax.apps.symmetry.shape import Shape
from mso_jax.apps.symmetry.verify import DEFAULT_SHARE, Judge, common_line, distinct

if TYPE_CHECKING:
    from mso_jax.learned.operator import ProxOperator

DEFAULT_TOLERANCE = 0.003
_COARSEST_CLOUD = 0.1
_MIN_POINTS = 30
_HOLE_DEPTH = 0.3  # how far, in radii, a point that lands in a hole typically is from the surface
_MISSES_TRIED = 4


class Plane(NamedTuple):
    """`normal . p = offset`. The share of the reflected surface lands within `error` x the shape's size."""

    normal: np.ndarray
    offset: float
    error: float


class Miss(NamedTuple):
    """A rejected plane. Either `tolerance` or `share` would accept it; one is None if no allowed value would."""

    normal: np.ndarray
    offset: float
    tolerance: float | None
    share: float | None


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
        share: The share of the reflected surface that had to land.
        nearest: The best rejected plane, if it failed narrowly or nothing passed.
        strays: How many points of a cloud were left out for lying apart from its surface.
    """

    planes: list[Plane]
    axes: list[Axis]
    sphere: np.ndarray | None
    tolerance: float
    size: float
    share: float = DEFAULT_SHARE
    nearest: Miss | None = None
    strays: int = 0

    def as_dict(self) -> dict[str, Any]:
        """The same in plain lists and numbers, for JSON."""

        def plain(record: Any) -> dict[str, Any]:
            return {name: np.asarray(value).tolist() for name, value in record._asdict().items()}

        sphere = None if self.sphere is None else {"center": self.sphere.tolist()}
        listed = {"planes": list(map(plain, self.planes)), "axes": list(map(plain, self.axes))}
        nearest = None if self.nearest is None else plain(self.nearest)
        numbers = {name: getattr(self, name) for name in ("tolerance", "size", "share", "strays")}
        return {**listed, "sphere": sphere, "nearest": nearest, **numbers}


def find_symmetry(
    vertices: Any,
    faces: Any = None,
    *,
    tolerance: float | None = None,
    share: float = DEFAULT_SHARE,
    method: "Literal['search', 'learned'] | ProxOperator" = "search",
) -> Symmetry:
    """Every mirror plane of a mesh or point cloud, each verified against the exact surface.

    Args:
        vertices: (n, 3) coordinates.
        faces: (m, 3) vertex numbers, or None for a point cloud.
        tolerance: How close to the surface its reflection must land, as a share of the shape's size.
            None is 0.003, or for a point cloud what the spacing of its points allows.
        share: How much of the reflection must land, from 0.5 to 1. Lower it for a scan with holes.
        method: Where proposals come from: descent and the principal axes, the shipped learned operator, or
            one from `train_symmetry`.
    """
    if isinstance(method, str) and method not in ("search", "learned"):
        raise ValueError(f"method must be 'search', 'learned' or a trained operator, got {method!r}")
    check_test(tolerance, share)
    shape = Shape(vertices, faces)
    tolerance = _default_tolerance(shape, share) if tolerance is None else tolerance
    judge = Judge(shape, tolerance * shape.size, share)
    nothing = Symmetry([], [], None, tolerance, shape.size * shape.radius, share, strays=shape.strays)
    if (center := judge.sphere()) is not None:
        return dataclasses.replace(nothing, sphere=shape.point_to_file(center))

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
    findings.consider(proposals.promising(rough, task, judge.tolerance + _HOLE_DEPTH * judge.outside))
    findings.complete()

    ranked = sorted(findings.verified(), key=lambda pair: pair[1])
    planes = [Plane(*_in_file(shape, row), error / shape.size) for row, error in ranked]
    axes = [Axis(shape.point_to_file(point), _signed(shape.to_file(direction))) for point, direction in findings.axes]
    rejected = findings.rejected()
    if not (planes or axes or len(rejected)):
        rejected = judge.polish(proposals.promising(rough, task, np.inf)[:_MISSES_TRIED], keep_all=True)
    nearest = _nearest_miss(judge, rejected, only_narrow=bool(planes or axes))
    return dataclasses.replace(nothing, planes=planes, axes=axes, nearest=nearest)


def check_test(tolerance: float | None, share: float, prefix: str = "") -> None:
    if tolerance is not None:
        check_between(f"{prefix}tolerance", tolerance, 0, misses.LOOSEST_TOLERANCE)
    if np.ndim(share) or not misses.LEAST_SHARE <= share <= 1:
        raise ValueError(f"{prefix}share must be a number from {misses.LEAST_SHARE} to 1, got {share!r}")


def _in_file(shape: Shape, row: np.ndarray) -> tuple[np.ndarray, float]:
    normal = _signed(shape.to_file(row[:3]))
    return normal, float(normal @ shape.point_to_file(row[3] * row[:3]))


def _nearest_miss(judge: Judge, rejected: np.ndarray, only_narrow: bool) -> Miss | None:
    if not len(rejected):
        return None
    best = misses.best_of(judge, rejected)
    if only_narrow and not misses.is_narrow(judge, best):
        return None
    return Miss(
        *_in_file(judge.shape, best), misses.accepting_tolerance(judge, best), misses.accepting_share(judge, best)
    )


def _default_tolerance(shape: Shape, share: float) -> float:
    if shape.is_mesh:
        return DEFAULT_TOLERANCE
    count = len(shape.corners)
    if count < _MIN_POINTS or (spacing := shape.spacing_tolerance(1 - share) / shape.size) > _COARSEST_CLOUD:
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
        self._fans: list[np.ndarray] = []  # the directions of lines whose planes are all settled
        self._outstanding: list[tuple[np.ndarray, float]] = []
        self.axes: list[Axis] = []

    def _off_axes(self, planes: np.ndarray) -> np.ndarray:
        """Beside an axis of revolution, only the plane across it can be a mirror."""
        return np.array([all(abs(plane[:3] @ fan) > 0.5 for fan in self._fans) for plane in planes], bool)

    def verified(self) -> list[tuple[np.ndarray, float]]:
        keep = np.isfinite(self._errors) & self._off_axes(self._tried)
        return [*zip(self._tried[keep], np.array(self._errors)[keep].tolist()), *self._outstanding]

    def rejected(self) -> np.ndarray:
        failed = self._tried[~np.isfinite(self._errors) & self._off_axes(self._tried)]
        return distinct(failed, 2 * self._judge.resolution, self._passed())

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
        if self._fans or any(abs(direction @ done) > 0.9999 for done in self._scanned):
            return
        point, direction = self._judge.centered(point, direction)
        self._scanned.append(direction)
        best = [(plane, self._judge.error(plane)) for plane in self._judge.outstanding(point, direction)]
        self._outstanding = [(plane, error) for plane, error in best if np.isfinite(error)]
        if self._outstanding:
            self._fans.append(direction)
        elif (candidates := self._judge.around(point, direction)) is None:
            self._fans.append(direction)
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
                self.scan(*common_line(fan))
        for _ in range(2):
            planes = np.array([row for row, _ in self.verified()]).reshape(-1, 4)[:20]
            images = planes - 2 * (planes[:, :3] @ planes[:, :3].T)[..., None] * planes[:, None]
            self.consider(distinct(images.reshape(-1, 4), 2 * self._judge.resolution, self._tried)[:60])
