"""Cutting the points that remain into chunks, by the speed seen so far."""

import collections
import threading
import time
from collections.abc import Iterable

from jaxattn.sweeping.kernel import Chunk

Span = tuple[int, int]

_CHUNK_BYTES = 1 << 23
# A chunk takes a second at first, and longer as a sweep goes on, so that its files stay few.
_SHORTEST, _LONGEST, _SHARE_OF_ELAPSED = 1.0, 60.0, 0.02
_GROWTH = 8


class Schedule:
    """An iterator of spans of points, which threads may share.

    Args:
        gaps: The spans still to do.
        step: Chunks are multiples of this many points.
        lanes: How many run at once.
        row_bytes: The size of a point's results.
        fixed: If given, each chunk has this many points.
    """

    def __init__(
        self, gaps: Iterable[Span], step: int, lanes: int, row_bytes: int, fixed: int | None
    ) -> None:
        self._gaps = collections.deque(gaps)
        self._left = sum(stop - start for start, stop in self._gaps)
        self._step, self._lanes, self._fixed = step, lanes, fixed
        self._most, self._length = _CHUNK_BYTES // row_bytes, step
        self._began, self._lock = time.monotonic(), threading.Lock()

    def __iter__(self) -> "Schedule":
        return self

    def __next__(self) -> Span:
        with self._lock:
            if not self._gaps:
                raise StopIteration
            # The last chunks are short, so that all lanes finish together.
            wanted = min(self._length, self._most, self._left // (2 * self._lanes))
            start, end = self._gaps.popleft()
            stop = min(start + (self._fixed or max(wanted // self._step, 1) * self._step), end)
            if stop < end:
                self._gaps.appendleft((stop, end))
            self._left -= stop - start
            return start, stop

    def record(self, chunk: Chunk) -> None:
        """Learn from a finished chunk."""
        elapsed, points = time.monotonic() - self._began, chunk.stop - chunk.start
        seconds = min(max(_SHARE_OF_ELAPSED * elapsed, _SHORTEST), _LONGEST)
        self._length = int(points * min(seconds / max(chunk.seconds, 1e-9), _GROWTH))
