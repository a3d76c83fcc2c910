"""The fixtures of the tests that use a browser or a TensorBoard."""

import os
from urllib.parse import urlsplit

import jax
import jax.numpy as jnp
import pytest
from flax import nnx

import nnxprof
from support import browser as browsers
from support.dashboard import AWKWARD_NAMES, AWKWARD_RUN, stack_trace
from support.models import GPT, gpt_loss, tokens
from support.traces import save


class Awkward(nnx.Module):
    def __init__(self):
        self.parts = nnx.Dict(
            {name: nnx.Linear(64, 64, rngs=nnx.Rngs(0)) for name in AWKWARD_NAMES}
        )

    def __call__(self, x):
        for name in AWKWARD_NAMES:
            x = self.parts[name](x)
        return x


def record(folder, function, *arguments):
    """Records four steps, under a name that the tests can know."""
    options = jax.profiler.ProfileOptions()
    options.session_id, options.python_tracer_level = "first", 0
    with nnxprof.trace(folder, profiler_options=options) as recording:
        for _ in range(4):
            with nnxprof.memory.profile_context("work"):
                jax.block_until_ready(function(*arguments))
            recording.step()


@pytest.fixture(scope="session")
def logdir(tmp_path_factory):
    """Two real captures, two TPU captures whose numbers are known, and one that is unreadable."""
    root = tmp_path_factory.mktemp("logs")
    record(root / "deep" / "gpt", nnx.jit(nnx.grad(gpt_loss)), GPT(nnx.Rngs(0)), tokens())
    record(root / AWKWARD_RUN, nnx.jit(lambda model, x: model(x)), Awkward(), jnp.ones((256, 64)))
    save(stack_trace(), root / "even")
    save(stack_trace(slow_ms=10), root / "uneven")
    save(b"not an xplane", root / "broken")
    return root


@pytest.fixture(scope="module")
def address(browser, logdir):
    with browsers.tensorboard("--logdir", logdir) as served:
        yield served


# Playwright runs an event loop in this thread, which other tests must not find.
@pytest.fixture(scope="module")
def browser():
    if not browsers.CHROMIUM:
        stop = pytest.fail if os.environ.get("CI", "").lower() == "true" else pytest.skip
        stop("the browser tests need `chromium` on PATH")
    with browsers.chromium() as running:
        yield running


@pytest.fixture
def page(browser):
    """A page that fails its test on an error in the console or a request that leaves the server."""
    context = browser.new_context(viewport={"width": 1280, "height": 900})
    page = context.new_page()
    page.problems = []

    def on_console(message):
        if message.type == "error":
            page.problems.append(f"{message.text} at {message.location['url']}")

    def on_request(request):
        url = urlsplit(request.url)
        if url.scheme in ("http", "https") and url.hostname != "127.0.0.1":
            page.problems.append(f"request for {request.url}")

    page.on("console", on_console)
    page.on("pageerror", lambda error: page.problems.append(str(error)))
    page.on("request", on_request)
    yield page
    context.close()
    assert page.problems == []
