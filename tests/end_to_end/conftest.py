import sys
import traceback

import pytest

from nnxprof._cli import main


@pytest.fixture
def run_here(tmp_path, monkeypatch, capsys):
    """`nnxprof run` in this process, where JAX is already loaded: its status, output and errors."""

    def run_here(script, *arguments):
        (tmp_path / "train.py").write_text(script)
        try:
            return main(["run", *arguments]), *capsys.readouterr()
        except SystemExit as refusal:
            return refusal.code, *capsys.readouterr()

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "argv", [])
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr(sys, "excepthook", traceback.print_exception)
    return run_here
