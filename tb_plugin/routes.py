"""The plugin's three routes. A request names a capture by its id in the list, never by a path."""

import json
import logging
from collections.abc import Callable, Mapping
from typing import Any

from tensorboard.backend import http_util
from werkzeug import Request, Response

from nnxprof.processing.base.errors import NnxprofError
from nnxprof.report.dashboard.html import bundle
from nnxprof.report.dashboard.views import answer, as_json
from nnxprof.report.dashboard.views.compare import Ranking
from nnxprof.tb_plugin.index import CaptureIndex
from nnxprof.tb_plugin.jobs import Jobs

_PATIENCE_S = 0.5

_log = logging.getLogger("nnxprof")


class Routes:
    def __init__(self, index: CaptureIndex) -> None:
        self._index = index
        self._jobs = Jobs()

    def apps(self) -> dict[str, Any]:
        return {
            "/index.js": Request.application(self._script),
            "/captures": Request.application(self._captures),
            "/view": Request.application(self._view),
        }

    def _script(self, request: Request) -> Response:
        return _respond(request, bundle(), mimetype="text/javascript")

    def _captures(self, request: Request) -> Response:
        return self._when_done(request, lambda: json.dumps(self._index.listing()._asdict()))

    def _view(self, request: Request) -> Response:
        query = request.args.to_dict()
        return self._when_done(request, lambda: self._answer(query))

    def _answer(self, query: Mapping[str, str]) -> str:
        if query.get("name") == "ranking":
            return as_json(Ranking(self._index.search(query.get("capture", ""))))
        capture = self._index.open(query.get("capture", ""))
        baseline = self._index.open(query["baseline"]) if "baseline" in query else None
        return answer(query.get("name", ""), capture, query, baseline)

    def _when_done(self, request: Request, work: Callable[[], str]) -> Response:
        """The work's JSON, or status 202 and its progress while it goes on."""
        try:
            body = self._jobs.collect(request.full_path, work, _PATIENCE_S)
        except NnxprofError as error:
            return _respond(request, json.dumps({"error": str(error)}), 400)
        except Exception as error:
            _log.exception("The Modules tab failed on %r", request.full_path)
            message = f"nnxprof failed here with {error!r}. TensorBoard's log has the traceback."
            return _respond(request, json.dumps({"error": message}), 500)
        if body is not None:
            return _respond(request, body)
        done, total = self._index.progress(request.args.get("capture", ""))
        return _respond(request, json.dumps({"done": done, "total": total}), 202)


def _respond(
    request: Request, body: str, code: int = 200, mimetype: str = "application/json"
) -> Response:
    response: Response = http_util.Respond(request, body, mimetype, code=code)
    return response
