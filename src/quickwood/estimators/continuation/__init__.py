"""Continued training: `fit(init_model=)`."""

from quickwood.estimators.continuation.recipe import continue_training

__all__ = ["continue_training"]
