"""The default recipe: short trials on held-out rows select features, tree configs and rounds."""

from quickwood.estimators.auto.recipe import fit_auto

__all__ = ["fit_auto"]
