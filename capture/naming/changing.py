"""The hook through which a plan's changes see modules' calls. A real run never sets it."""

import threading
from collections.abc import Callable
from typing import Any, NamedTuple

from nnxprof.capture.naming.framework import Framework, Invoke
from nnxprof.capture.naming.stack import Call

Proceed = Callable[[Any, Any], Any]  # Makes a call, given its args and kwargs.


class Invocation(NamedTuple):
    """A call of a module's method that is about to be made."""

    call: Call
    framework: Framework
    method: str
    function: Any  # The method itself.
    invoke: Invoke | None  # Makes the call on a copy of the module. None if that is impossible.

    @property
    def path(self) -> str:
        return self.call.model.records.name + self.call.row.path


class _Thread(threading.local):
    around_calls: Callable[[Invocation, Proceed, Any, Any], Any] | None = None


changing = _Thread()
