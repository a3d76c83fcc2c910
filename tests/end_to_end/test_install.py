"""Installed outside the checkout, the demo and the tab work."""

import json
import re
import shutil
import subprocess
import sys
import sysconfig
import time
import urllib.parse
import urllib.request
import venv
import zipfile
from pathlib import Path

import pytest

from support.folders import ROOT


def run(*command, cwd=None):
    done = subprocess.run(command, cwd=cwd, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    """The working tree as a new repository, without the links, as a clone on Windows has it."""
    if not (ROOT / ".git").exists():
        pytest.skip("this is not a Git checkout")
    copy = tmp_path_factory.mktemp("repository")
    listed = run("git", "ls-files", "-z", "--cached", "--others", "--exclude-standard", cwd=ROOT)
    for name in listed.split("\0"):
        if (ROOT / name).is_file():
            (copy / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, copy / name)
    git = ("git", "-c", "user.name=test", "-c", "user.email=test@example.invalid")
    for arguments in (["init"], ["add", "."], ["commit", "--no-gpg-sign", "-m", "All"]):
        run(*git, *arguments, cwd=copy)
    return copy


@pytest.fixture(scope="module")
def wheel(repository, tmp_path_factory):
    """Built from the sdist, which tests that too."""
    folder = tmp_path_factory.mktemp("dist")
    run(sys.executable, "-m", "build", "--no-isolation", "--outdir", folder, repository)
    [wheel] = folder.glob("*.whl")
    return wheel


def install(requirement, folder):
    """A new environment with nnxprof, which borrows only the dependencies from this one."""
    venv.create(folder, symlinks=True)
    [packages] = folder.glob("lib/*/site-packages")
    (packages / "dependencies.pth").write_text(sysconfig.get_path("purelib"))
    python = folder / "bin" / "python"
    flags = ("--no-deps", "--no-build-isolation", "--ignore-installed", "--no-index")
    run(python, "-m", "pip", "install", *flags, requirement)
    where = run(python, "-c", "import nnxprof.report as r; print(r.__file__)", cwd=folder)
    assert Path(where).is_relative_to(packages)
    return folder / "bin"


def get(url):
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    while (response := direct.open(url, timeout=60)).status == 202:
        time.sleep(0.1)
    return response.read().decode()


def test_the_wheel_has_one_import_name(wheel):
    tops = {name.split("/")[0] for name in zipfile.ZipFile(wheel).namelist()}

    assert {top for top in tops if not top.endswith(".dist-info")} == {"nnxprof"}


def test_an_install_from_git_has_the_files_of_the_wheel(wheel, repository, tmp_path):
    install(f"git+{repository.as_uri()}", tmp_path)

    (packages,) = tmp_path.glob("lib/*/site-packages")
    with zipfile.ZipFile(wheel) as archive:
        names = [name for name in archive.namelist() if name.startswith("nnxprof/")]
        assert "nnxprof/report/static/index.js" in names
        assert [x for x in names if (packages / x).read_bytes() != archive.read(x)] == []


def test_the_demo_and_the_tab_work(wheel, tmp_path):
    command = [install(wheel, tmp_path / "env") / "nnxprof", "demo", "--port", "0"]

    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    with subprocess.Popen(command, cwd=tmp_path, **pipes) as demo:
        try:
            output = ""
            while not (served := re.search(r"http://127\.0\.0\.1:\d+/", output)):
                output += (line := demo.stdout.readline())
                assert line, output
            tab = json.loads(get(f"{served[0]}data/plugins_listing"))["nnxprof"]
            routes = f"{served[0]}data/plugin/nnxprof"
            [capture] = json.loads(get(f"{routes}/captures"))["captures"]
            query = urllib.parse.urlencode({"name": "modules", "capture": capture})
            modules, script = get(f"{routes}/view?{query}"), get(f"{routes}/index.js")
        finally:
            demo.terminate()

    assert "[optimizer]" in output
    assert (tab["enabled"], tab["tab_name"]) == (True, "Modules")
    assert "blocks.0/attn" in modules
    assert script == (ROOT / "report" / "static" / "index.js").read_text()
