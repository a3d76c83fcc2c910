"""Each kind of result shows itself as a cell's value, in a real Jupyter kernel."""

import pytest
from jupyter_client import KernelManager

SET_UP = """
import jax.numpy as jnp, nnxprof
from flax import nnx

model, x = nnx.Sequential(nnx.Linear(8, 8, rngs=nnx.Rngs(0))), jnp.ones((4, 8))
with nnxprof.trace("logs") as recording:
    nnx.jit(lambda model, x: model(x))(model, x)
profile = recording.profile
"""


@pytest.fixture(scope="module")
def run_cell(tmp_path_factory):
    kernel = KernelManager(ip="127.0.0.1")
    kernel.start_kernel(cwd=tmp_path_factory.mktemp("notebook"))
    client = kernel.client()
    client.start_channels()

    def run(code):
        outputs = []
        reply = client.execute_interactive(code, output_hook=outputs.append, timeout=120)
        assert reply["content"]["status"] == "ok", reply["content"]
        return [x["content"]["data"] for x in outputs if x["msg_type"] == "execute_result"]

    try:
        client.wait_for_ready(timeout=120)
        run(SET_UP)
        yield run
    finally:
        client.stop_channels()
        kernel.shutdown_kernel(now=True)


@pytest.mark.parametrize(
    ("cell", "kind", "words"),
    [
        ("profile", "text/plain", "ms/step"),
        ("profile.table(sort='self')", "text/plain", "ms/step"),
        ("profile.to_html()", "text/html", "<iframe"),
        ("nnxprof.inspect(model, x)", "text/plain", "layers.0"),
        ("profile.memory()", "text/plain", "layers.0"),
        ("nnxprof.diff(profile, profile)", "text/plain", "verdict"),
        ("profile.graph()", "text/markdown", "```mermaid\nflowchart"),
    ],
)
def test_a_result_renders(run_cell, cell, kind, words):
    [result] = run_cell(cell)

    assert words in result[kind]
