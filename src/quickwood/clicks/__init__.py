"""Click-through rate (CTR) prediction from an impression log, and ranking by predicted CTR."""

from quickwood.clicks.model import ClickModel

__all__ = ["ClickModel"]
