"""What a logdir holds. TensorBoard asks on every refresh, and waits for the answer."""

import math
import time
from typing import Literal

from nnxprof.processing.base.errors import NnxprofError
from nnxprof.processing.base.storage import is_url
from nnxprof.processing.loading.discovery import contents
from nnxprof.tb_plugin.jobs import Jobs

Contents = Literal["captures", "other", "nothing", "unknown"]

_PATIENCE_S = 1
_LEAST_REST_S, _REST_PER_SEARCH = 60, 20


class Lookout:
    """A bucket is searched in the background, seldom, and no more once it has a capture."""

    def __init__(self, logdir: str) -> None:
        self._logdir, self._jobs = logdir, Jobs()
        self._known: Contents = "unknown"
        self._next_search = 0.0

    def contents(self) -> Contents:
        if not is_url(self._logdir):
            return self._search()
        if time.monotonic() >= self._next_search:
            # The key is new for each search, so that an uncollected one does not stand in for it.
            self._jobs.collect(self._next_search, self._search, _PATIENCE_S)
        return self._known

    def _search(self) -> Contents:
        start = time.monotonic()
        try:
            self._known = contents(self._logdir)
        except NnxprofError:  # The tab itself says why.
            self._known = "other"
        now = time.monotonic()
        rest = max(_LEAST_REST_S, _REST_PER_SEARCH * (now - start))
        self._next_search = math.inf if self._known == "captures" else now + rest
        return self._known
