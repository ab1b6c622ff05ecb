"""Running a fit in this process or on Ray workers, with optional checkpoints."""

from collections.abc import Callable
from os import PathLike

from quickwood.backends.base import get_backend
from quickwood.boosting.checkpoints import CheckpointDirectory
from quickwood.collective import Communicator
from quickwood.core.execution import ExecutionContext
from quickwood.core.extras import require_extra
from quickwood.core.validation import integer_in_range, optional, validate_parameter

MAX_WORKERS = 1024


def run_fit[R](
    fit: Callable[[ExecutionContext], R],
    n_jobs: int | None,
    ray_workers: int | None,
    checkpoint: str | PathLike[str] | None,
    device: str = "cpu",
) -> R:
    """Call `fit(context)` in this process or on every Ray worker, and return its result.

    Parameters
    ----------
    fit : callable
        Must return the same result on every worker.
    n_jobs : int or None
        The number of threads per process.
    ray_workers : int or None
        The number of Ray workers. None runs `fit` in this process.
    checkpoint : path or None
        The directory for checkpoints, which are deleted when `fit` succeeds.
    device : str, default="cpu"
        The value of `context.device`. Its back end is loaded before `fit` reads any data.
    """

    def fit_on_device(context: ExecutionContext) -> R:
        get_backend(device)  # on the worker, because the driver may have no such device
        return fit(context.with_device(device))

    validate_parameter("ray_workers", ray_workers, optional(integer_in_range(1, MAX_WORKERS)))
    if ray_workers is not None:
        with require_extra("ray"):
            from quickwood.distributed.driver import run_on_ray

        return run_on_ray(fit_on_device, n_jobs, ray_workers, checkpoint)
    checkpoint_store = None if checkpoint is None else CheckpointDirectory(checkpoint)
    communicator = Communicator(checkpoint_store=checkpoint_store)
    result = fit_on_device(
        ExecutionContext.from_n_jobs(n_jobs).with_communicator(communicator).with_new_timer()
    )
    if checkpoint_store:
        checkpoint_store.delete_logs()
    return result
