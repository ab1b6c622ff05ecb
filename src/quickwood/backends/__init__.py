"""Device back ends, behind the protocols in `base`."""
