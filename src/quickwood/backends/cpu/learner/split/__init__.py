"""The split-finding stage: the best threshold or category set for a leaf or a level."""
