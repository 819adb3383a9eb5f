"""Figures. A function with an `ax` argument draws on those Matplotlib axes, or on new ones, and returns them."""

from mso_jax.plot.applications import detections, mirror_planes, rollout_steps
from mso_jax.plot.canvas import figure
from mso_jax.plot.solutions import landscape, residuals, training_curve, trajectories

__all__ = [
    "detections",
    "figure",
    "landscape",
    "mirror_planes",
    "residuals",
    "rollout_steps",
    "training_curve",
    "trajectories",
]
