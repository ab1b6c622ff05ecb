"""The choice between growing one tree on all threads, and one tree on each thread."""

from collections.abc import Iterable
from itertools import islice

from quickwood.backends.cpu.gradient_computer import CpuGradientComputer, draw_sample
from quickwood.backends.cpu.gradient_sketch import GradientSketch
from quickwood.backends.cpu.learner.parallel_trees import ParallelTreeBatch, get_batch_capacity
from quickwood.backends.cpu.learner.tree_learner import CpuTreeLearner
from quickwood.backends.params import TreeIndependence, TreeRequest

# With this many rows per thread, sharing a tree among threads is faster than leaving some idle.
_MIN_ROWS_PER_THREAD = 8192


class BatchingTreeLearner:
    """A `TreeLearner` that grows independent trees in a `ParallelTreeBatch` where that helps."""

    def __init__(
        self,
        learner: CpuTreeLearner,
        gradients: CpuGradientComputer,
        independence: TreeIndependence,
        sketch: GradientSketch | None = None,
    ) -> None:
        self.learner = learner
        self._sketch = sketch
        self._thread_count = thread_count = gradients.scores.pool.thread_count
        spans_rounds = independence is TreeIndependence.ENSEMBLE
        row_count = gradients.buffer.row_count
        self._max_threads_per_tree = 1 if spans_rounds else row_count // _MIN_ROWS_PER_THREAD

        self._batch: ParallelTreeBatch | None = None
        capacity = 0 if independence is TreeIndependence.NONE else get_batch_capacity(learner)
        if capacity and spans_rounds and gradients.sampling:
            samplers = [gradients.create_thread_sampler() for _ in range(thread_count)]
            buffers = [sampler.buffer for sampler in samplers]
            self._batch = ParallelTreeBatch(learner, buffers, capacity)
            self._batch.set_samplers(draw_sample, samplers)
        elif capacity:
            self._batch = ParallelTreeBatch(learner, [gradients.buffer] * thread_count, capacity)

    def grow_tree(self, request: TreeRequest, upcoming: Iterable[TreeRequest] = ()) -> int:
        """Append the tree of `request` and return its index, starting a batch if possible."""
        if self._batch is not None:
            if not self._batch.pending_count:
                self._start_batch(self._batch, request, upcoming)
            if self._batch.pending_count:
                return self._batch.append_next_tree()
        if self._sketch is not None:
            self._sketch.update_buffer(request.seed)
        return self.learner.grow_tree(request.output, request.seed, request.random_strength)

    def _start_batch(
        self, batch: ParallelTreeBatch, first: TreeRequest, upcoming: Iterable[TreeRequest]
    ) -> None:
        """Grow `first` and the following trees in parallel, if there are at least two."""
        requests = [first, *islice(upcoming, batch.capacity - 1)]
        # Trees that would leave threads idle are grown singly, if one tree can use more threads.
        remainder = len(requests) % self._thread_count
        batch_size = len(requests) - (remainder if self._max_threads_per_tree > remainder else 0)
        if batch_size > 1:
            batch.grow_trees(
                [(tree.output, tree.seed, tree.sample_seed) for tree in requests[:batch_size]],
                first.random_strength,
            )

    def dump_last_tree(self) -> bytes:
        """Serialize the splits of the last tree."""
        return self.learner.dump_last_tree()

    def load_tree(self, output: int, data: bytes) -> int:
        """Append a tree from `dump_last_tree`, and return its index."""
        return self.learner.load_tree(output, data)
