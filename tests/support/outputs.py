"""Every output of some captures, through the public surface alone.

To show that a change alters none, write them before and after it and compare the folders:

    PYTHONPATH=tests python -m support.outputs before demo_logs/* $NNXPROF_TEST_TRACES/*/
"""

import json
import sys
import tempfile
from contextlib import redirect_stderr
from io import StringIO
from pathlib import Path
from types import SimpleNamespace

from tensorboard.plugins.base_plugin import TBContext
from werkzeug.test import Client

from nnxprof._cli import main
from nnxprof.tb_plugin import ModulesPlugin

_FORMATS = ("text", "json", "csv", "markdown", "perfetto", "pprof", "speedscope")
COMMANDS = [
    *(f"report --format {name}" for name in _FORMATS),
    *(f"report {view} --format {name}" for view in ("--ops", "--memory") for name in _FORMATS[:3]),
    *(f"report {part} --format json" for part in ("--step 0", "--phase backward", "--device 0")),
    *(f"diff --format {name}" for name in ("text", "json", "markdown")),
    *(f"graph --format {name}" for name in ("dot", "mermaid", "json")),
    "ir",
]
VIEWS = ("overview", "modules", "details", "ir", "timeline", "graph", "memory", "compare")


class Served:
    """The plugin's routes, with no server."""

    def __init__(self, logdir="", spec=""):
        context = TBContext(logdir=str(logdir), flags=SimpleNamespace(logdir_spec=spec))
        self.plugin = ModulesPlugin(context)
        self.apps = self.plugin.get_plugin_apps()

    def once(self, route, **query):
        return Client(self.apps[route]).get(route, query_string=query)

    def get(self, route, **query):
        while (response := self.once(route, **query)).status_code == 202:
            pass
        return response.json


def command_output(command, logdir):
    """What the command writes, or else its error. `diff` compares the capture with itself."""
    name, *flags = command.split()
    paths = [str(logdir)] * (2 if name == "diff" else 1)
    with tempfile.TemporaryDirectory() as folder, redirect_stderr(StringIO()) as errors:
        file = Path(folder, "output")
        status = main([name, *paths, *flags, "--no-cache", "--output", str(file)])
        return errors.getvalue().encode() if status else file.read_bytes()


def view_outputs(logdir):
    served = Served(logdir)
    listing = served.get("/captures")
    newest = listing["captures"][0]
    views = {x: served.get("/view", name=x, capture=newest, baseline=newest) for x in VIEWS}
    return {"captures": listing, **views}


def write_outputs(logdir, folder):
    folder.mkdir(parents=True)
    for command in COMMANDS:
        (folder / command).write_bytes(command_output(command, logdir))
    for name, answer in view_outputs(logdir).items():
        (folder / f"view {name}").write_text(json.dumps(answer, indent=1, sort_keys=True))


if __name__ == "__main__":
    target, *logdirs = map(Path, sys.argv[1:])
    for logdir in logdirs:
        write_outputs(logdir, target / logdir.name)
