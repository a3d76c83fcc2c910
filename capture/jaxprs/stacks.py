"""The Python stack of a jaxpr's equation, without JAX's frames and ours."""

import os
from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import Any

from nnxprof import capture
from nnxprof.capture.internals import private_jax
from nnxprof.processing.program.model import Frame

_INSPECTION = os.path.join(capture.FOLDER, "inspection", "")


class Stack(Sequence[Frame]):
    """Read when first needed, as counting FLOPs needs hardly any."""

    def __init__(self, eqn: Any) -> None:
        self._eqn = eqn

    def __getitem__(self, index: Any) -> Any:
        return self._frames[index]

    def __iter__(self) -> Iterator[Frame]:
        return iter(self._frames)

    def __len__(self) -> int:
        return len(self._frames)

    @cached_property
    def _frames(self) -> list[Frame]:
        frames = []
        for code, offset in private_jax.raw_frames(self._eqn):
            file = code.co_filename
            if not file.startswith((private_jax.FOLDER, capture.FOLDER)):
                frames.append(Frame(file, private_jax.line_of(code, offset), code.co_name))
            elif file.startswith(_INSPECTION):
                break  # Beyond is whoever asked for the inspection.
        return frames


def is_jax_function(eqn: Any) -> bool:
    """Whether `eqn` calls a jitted function of JAX's own, such as `relu` or `where`."""
    if eqn.primitive.name != "jit":
        return False
    return private_jax.is_jaxs_source(eqn.params["jaxpr"].jaxpr.debug_info.func_src_info or "")
