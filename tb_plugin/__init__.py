"""The TensorBoard plugin: HTTP routes only."""

from functools import cached_property
from typing import TYPE_CHECKING, Any

from tensorboard.plugins import base_plugin

if TYPE_CHECKING:
    from nnxprof.tb_plugin.index import CaptureIndex


class ModulesPlugin(base_plugin.TBPlugin):  # type: ignore[misc]
    """The Modules tab.

    A failed import at the top of this file would stop TensorBoard, so the methods do the importing.
    """

    plugin_name = "nnxprof"

    def __init__(self, context: Any) -> None:
        self._context = context

    @cached_property
    def _index(self) -> "CaptureIndex":
        from nnxprof.tb_plugin.index import CaptureIndex, logdirs

        spec = getattr(self._context.flags, "logdir_spec", "")
        return CaptureIndex(logdirs(self._context.logdir, spec))

    def get_plugin_apps(self) -> dict[str, Any]:
        from nnxprof.tb_plugin.routes import Routes

        return Routes(self._index).apps()

    def is_active(self) -> bool:
        return self._index.is_worth_a_tab()

    def frontend_metadata(self) -> Any:
        return base_plugin.FrontendMetadata(es_module_path="/index.js", tab_name="Modules")
