"""Collective operations and remote objects for the workers of a distributed fit.

Every worker runs the same program (SPMD), and so makes the same collective calls in the same
order. A single process uses `LOCAL_COMMUNICATOR`, whose calls involve no communication.
"""

from quickwood.collective.communicator import (
    LOCAL_COMMUNICATOR,
    AllreduceSum,
    CheckpointStore,
    Communicator,
)
from quickwood.collective.object_store import ObjectRef, ObjectStore

__all__ = [
    "LOCAL_COMMUNICATOR",
    "AllreduceSum",
    "CheckpointStore",
    "Communicator",
    "ObjectRef",
    "ObjectStore",
]
