"""Proximal operators learned over a family of tasks."""
