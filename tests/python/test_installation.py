"""Installing as a user would, and meeting another torch."""

import importlib
import json
import os
import runpy
import subprocess
import sys
import sysconfig
import venv
from importlib import metadata
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

import gradaudit
from gradaudit._cli import main
from loops import ROOT


@pytest.mark.parametrize(
    ("origin", "source"),
    [
        ({"url": ROOT.as_uri(), "dir_info": {}}, str(ROOT)),
        ({"url": "file:///a", "vcs_info": {"vcs": "git", "commit_id": "1f"}}, "git+file:///a@1f"),
        ({"url": "file:///a.whl", "archive_info": {}}, "/path/to/gradaudit"),
    ],
)
def test_another_torch_gets_the_command_that_mends_it(origin, source, monkeypatch, capsys):
    distribution = SimpleNamespace(read_text=lambda _name: json.dumps(origin), version="1")
    monkeypatch.setattr(metadata, "distribution", lambda _name: distribution)
    monkeypatch.setattr(torch, "__version__", "2.99.0")
    monkeypatch.delitem(sys.modules, "gradaudit._native", raising=False)
    with pytest.raises(ImportError, match=r"but torch 2\.99\.0 is installed") as error:
        importlib.import_module("gradaudit._native")
    assert "pip install --force-reinstall --no-deps --no-cache-dir" in str(error.value)
    assert source in str(error.value)
    assert main(["doctor"]) == 1
    assert str(error.value) in capsys.readouterr().out


@pytest.mark.parametrize(
    ("cuda", "nvcc", "setting", "wanted"),
    [
        ("'13.0'", "13.0", "", []),
        ("'13.0'", "12.2", "", ["cuda-toolkit[nvcc,cccl,cudart,crt,nvvm]==13.0.*"]),
        ("'13.0'", "11.8", "OFF", []),
        ("None", "11.8", "", []),
    ],
)
def test_a_build_asks_for_nvidias_compiler_only_if_it_needs_one(
    cuda, nvcc, setting, wanted, tmp_path, monkeypatch
):
    backend = runpy.run_path(str(ROOT / "cmake/build_backend.py"))
    (tmp_path / "version.py").write_text(f"__version__ = '2.11.0'\ncuda: Optional[str] = {cuda}\n")
    (tmp_path / "bin").mkdir()
    (tmp_path / "bin/nvcc").write_text(f"#!/bin/sh\necho release {nvcc}")
    (tmp_path / "bin/nvcc").chmod(0o755)
    monkeypatch.delenv("CUDACXX", raising=False)
    for name, value in {
        "TORCH_ROOT": tmp_path,
        "CUDA_HOME": tmp_path,
        "GRADAUDIT_CUDA": setting,
    }.items():
        monkeypatch.setenv(name, str(value))
    assert backend["_further_requirements"]() == wanted


def test_the_extension_needs_no_yaml_cpp_of_the_system():
    home = Path(gradaudit.__file__).parent
    [extension] = home.glob("_core*.so")
    libraries = subprocess.check_output(["ldd", extension], text=True).splitlines()
    assert any("libc.so" in line for line in libraries)
    assert all(str(home) in line for line in libraries if "yaml" in line)


@pytest.mark.slow
@pytest.mark.parametrize("way", ["folder", "git", "wheel"])
def test_pip_installs_it_beside_this_torch(way, tmp_path):
    venv.create(tmp_path / "env", with_pip=True)
    python = tmp_path / "env/bin/python"
    # It borrows torch, and its own gradaudit comes first.
    [site] = tmp_path.glob("env/lib/python*/site-packages")
    (site / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    source = f"git+{ROOT.as_uri()}" if way == "git" else ROOT

    def run(*arguments):
        environment = {**os.environ, "CCACHE_BASEDIR": str(tmp_path.parents[2])}
        return subprocess.check_output(
            [python, *arguments], cwd=tmp_path, text=True, env=environment
        )

    if way == "wheel":
        run("-m", "pip", "wheel", "--no-deps", source)
        [source] = tmp_path.glob("*.whl")
    run("-m", "pip", "install", "--ignore-installed", "--no-deps", source)
    code = "import gradaudit._build as b; print(b.__file__, b.TORCH_VERSION)"
    assert run("-c", code).split() == [str(site / "gradaudit/_build.py"), torch.__version__]
    assert "FAIL" not in run("-m", "gradaudit", "doctor")
