"""Class-agnostic object detection: boxes are the fixed points of a learned operator. Needs the `detect` extra."""

from mso_jax.apps.detection.datasets import Dataset, read_dataset
from mso_jax.apps.detection.detector import Detections, Detector, load_detector
from mso_jax.apps.detection.scoring import Scores, evaluate
from mso_jax.apps.detection.training import train_detector

__all__ = ["Dataset", "Detections", "Detector", "Scores", "evaluate", "load_detector", "read_dataset", "train_detector"]
