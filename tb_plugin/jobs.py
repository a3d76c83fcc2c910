"""Slow answers, worked out in the background while the browser asks again."""

import threading
from collections.abc import Callable, Hashable
from concurrent.futures import Future, wait

# Answers that nobody came back for are dropped beyond this many.
_UNCOLLECTED = 16


class Jobs:
    """Runs slow work in threads. A long request would hold one of a browser's six connections."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._jobs: dict[Hashable, Future[str]] = {}

    def collect(self, key: Hashable, work: Callable[[], str], patience_s: float) -> str | None:
        """Return `work`'s result, or None if it needs longer. The same `key` rejoins the job."""
        with self._lock:
            job = self._jobs.get(key)
            if job is None:
                finished = [other for other, future in self._jobs.items() if future.done()]
                for other in finished[:-_UNCOLLECTED]:
                    del self._jobs[other]
                job = self._jobs[key] = Future()
                # A daemon, unlike an executor's thread, lets Ctrl-C stop TensorBoard at once.
                threading.Thread(target=_run, args=(work, job), daemon=True).start()
        if not wait([job], patience_s).done:
            return None
        with self._lock:
            if self._jobs.get(key) is job:
                del self._jobs[key]
        return job.result()


def _run(work: Callable[[], str], job: Future[str]) -> None:
    try:
        job.set_result(work())
    except BaseException as error:
        job.set_exception(error)
