"""The value that decides which of JAX's cached jaxprs and executables may be reused.

Names are baked into a jaxpr, but JAX's caches know nothing of them. They do take the value of every
user context as a part of their key, so nnxprof has one, and changes it whenever a cached result
would have the wrong names or none. No cache is ever cleared.

    step(model, x)                # Under None: compiled without names.
    with nnxprof.scopes():
        step(model, x)            # Under (registry, None): compiled again, with names.
    step(model, x)                # Under None again: the first executable.

The second half of the value does the same within one tracing. Given `layer = nnx.remat(f)`, the
call `layer(blocks[0], x)` caches a jaxpr that says `blocks.0`, and `layer(blocks[1], x)` would get
that one. So `stack.staging` changes the key after the first call, and JAX traces `f` again.

Creating a context makes every warm function compile once more. So this file imports JAX alone, and
is loaded as early as JAX is.
"""

from typing import Any

import jax

# None while names are off. Otherwise `(registry, key)`.
NAMING: Any = jax.make_user_context(None)  # type: ignore[no-untyped-call]
