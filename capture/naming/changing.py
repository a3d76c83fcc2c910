"""Where a plan's changes meet the calls of modules. A real run never has any."""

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
    invoke: Invoke | None  # Makes the call on a copy of the module. None if it cannot be.

    @property
    def path(self) -> str:
        return self.call.model.records.name + self.call.row.path


class _Thread(threading.local):
    around_calls: Callable[[Invocation, Proceed, Any, Any], Any] | None = None


changing = _Thread()
