"""Maps the top-level source folders into the one installed package, `nnxprof`.

The links in `src/nnxprof` exist for type checkers alone, so a clone without them installs too.
"""

from pathlib import Path

from setuptools import setup

FOLDERS = ("capture", "processing", "report", "tb_plugin")


def packages(folder: str, name: str) -> dict[str, str]:
    """The package in `folder` and those below it, by import name."""
    found = {name: folder}
    for child in sorted(Path(folder).iterdir()):
        if (child / "__init__.py").is_file() and not child.is_symlink():
            found |= packages(child.as_posix(), f"{name}.{child.name}")
    return found


package_dir = packages("src/nnxprof", "nnxprof")
for folder in FOLDERS:
    package_dir |= packages(folder, f"nnxprof.{folder}")

setup(
    packages=list(package_dir),
    package_dir=package_dir,
    package_data={"nnxprof": ["py.typed", "*.pyi"], "nnxprof.report": ["static/*"]},
    include_package_data=False,
)
