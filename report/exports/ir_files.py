"""The files that each module's IR is written to."""

import re
from pathlib import PurePath

from nnxprof.processing.base.paths import name_of, parent_of

_SUFFIXES = {"jaxpr": "jaxpr", "stablehlo": "mlir", "hlo": "hlo"}


class FileNames:
    """`GPT/blocks.0.jaxpr` for a module, and `GPT/embed.attend.jaxpr` for one of its methods.

    A name is the user's, so it is made safe, and unique on a file system that ignores case.
    """

    def __init__(self) -> None:
        self._stems: dict[tuple[str, str | None], PurePath] = {}
        self._taken = {"program"}

    def file(self, path: str | None, method: str | None, level: str) -> PurePath:
        stem = "program" if path is None else self._stem(path, method)
        return PurePath(f"{stem}.{_SUFFIXES[level]}")

    def _stem(self, path: str, method: str | None) -> PurePath:
        if (path, method) not in self._stems:
            parent, name = parent_of(path), name_of(path)
            folder = self._stem(parent, None) if parent else PurePath()
            name = f"{name}.{method}" if method else name
            # Without its suffix, the folder of a module `a.hlo` cannot clash with `a`'s file.
            name = re.sub(r"[^\w.\[\] -]|^\.|\.(?=(jaxpr|mlir|hlo)?$)", "_", name)[:60]
            stem, number = folder / name, 1
            while str(stem).casefold() in self._taken:
                number += 1
                stem = folder / f"{name}~{number}"
            self._taken.add(str(stem).casefold())
            self._stems[path, method] = stem
        return self._stems[path, method]
