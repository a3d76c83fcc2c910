"""An opened capture, which is what the API, the commands, the views and the exports work on."""

from typing import TYPE_CHECKING, Protocol

from nnxprof.processing.profile.model import Profile

if TYPE_CHECKING:  # A report from the cache needs none of the readers.
    from nnxprof.processing.trace.programs import OpenedProgram
    from nnxprof.processing.trace.timeline import Timeline


class Capture(Protocol):
    """A profile, and the details that its sums leave out. It need not come from a trace."""

    @property
    def profile(self) -> Profile: ...

    def program(self, index: int, host: int | None = None) -> "OpenedProgram":
        """`profile.programs[index]`, as `host` compiled it, or else as the first host did."""

    def timeline(self, host: int) -> "Timeline":
        """One host's single events."""

    def at_step(self, step: int | None) -> "Capture":
        """The same, with single ops timed in that step alone. None is for all steps.

        Each op's time in each step would be as large as the trace, so this reads it again.
        """
