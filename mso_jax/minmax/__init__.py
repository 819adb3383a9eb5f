"""Operators of games, and the extragradient family as optax transformations."""
