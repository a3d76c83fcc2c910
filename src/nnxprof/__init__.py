"""Per-module time, FLOPs and memory for Flax models.

    with nnxprof.trace("logs") as recording:
        train_step(model, optimizer, batch)
    print(recording.profile)

The names in `__all__` are the public surface. Everything else may change in any release.
"""

import lazy_loader

from nnxprof.capture.startup import after_importing_jax, prepare_for_jax
from nnxprof.processing.base.version import VERSION as __version__

after_importing_jax(prepare_for_jax)

# The names in `__init__.pyi` load on first use, so that reading a capture never imports JAX.
__getattr__, _, __all__ = lazy_loader.attach_stub(__name__, __file__)
__all__ += ["__version__"]


def __dir__() -> list[str]:
    return sorted(__all__)
