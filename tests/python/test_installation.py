"""Installing as a user would, and meeting another torch, or none."""

import os
import runpy
import shutil
import subprocess
import sys
import sysconfig
import venv
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch

import gradaudit
from gradaudit._errors import InstallationError
from gradaudit._native import building, shims
from loops import ROOT

TRACE = ROOT / "tests/traces/format1"
WITHOUT = """
import sys
sys.modules[sys.argv.pop(1)] = None
from gradaudit._cli import main
sys.exit(main())
"""


@pytest.fixture
def compiler(tmp_path, monkeypatch):
    """Sets what stands for the compiler, and returns the file with a line for each of its calls."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "a cache"))

    def use(script='sleep 0.2; while [ "$1" != -o ]; do shift; done; touch "$2"'):
        (tmp_path / "cxx").write_text(f"cat >/dev/null; echo >>{tmp_path}/calls; {script}")
        monkeypatch.setenv("CXX", f"sh {tmp_path}/cxx")
        return tmp_path / "calls"

    return use


@pytest.mark.parametrize("build", ["", "+cpu", "+cu999"])
def test_each_build_of_a_release_takes_the_included_shim(build, compiler, monkeypatch):
    calls, release = compiler(), torch.__version__.partition("+")[0]
    monkeypatch.setattr(torch, "__version__", release + build)
    assert shims._find() == building.SHIMS / release / building.FILE
    assert not calls.exists()


@pytest.mark.parametrize("version", ["2.99.0+cpu", "2.11.0.dev20260101", "2.11.0a0+git1f"])
def test_another_torch_gets_one_shim_of_its_own(version, compiler, monkeypatch, tmp_path, capsys):
    calls = compiler()
    monkeypatch.setattr(torch, "__version__", version)
    with ThreadPoolExecutor() as pool:
        [shim] = set(pool.map(lambda _: shims._find(), range(3)))
    assert shim.is_file()
    assert shim.is_relative_to(tmp_path / "a cache")
    assert capsys.readouterr().err.count(f"building its shim for torch {version}") == 1
    assert (shims._find(), capsys.readouterr().err, calls.read_text()) == (shim, "", "\n")

    monkeypatch.setattr(torch.version, "git_version", "another commit")
    assert shims._find() != shim


def test_a_failed_build_says_why_and_is_tried_again(compiler, monkeypatch):
    monkeypatch.setattr(torch, "__version__", "2.99.0")
    compiler("echo Python.h is missing >&2; exit 1")
    with pytest.raises(InstallationError, match=r"(?s)2\.99\.0:\n  Python.h is missing.*C\+\+20"):
        shims._find()
    monkeypatch.setenv("CXX", "no-such-compiler")
    with pytest.raises(InstallationError, match="no-such-compiler"):
        shims._find()
    compiler()
    assert shims._find().is_file()


def test_too_old_a_torch_is_refused(monkeypatch):
    monkeypatch.setattr(torch, "__version__", "2.9.1")
    with pytest.raises(ImportError, match=r"needs torch 2\.11 or later, and this is 2\.9\.1"):
        shims._find()


@pytest.mark.parametrize(
    ("arguments", "status", "said"),
    [
        (["--help"], 0, "Exit status"),
        (["run", "--help"], 0, "--backend"),
        (["schema", "report"], 0, '"verdict"'),
        (["diff", TRACE, TRACE, "--report", "r.html", "--report", "r.json"], 0, "PASS"),
        (["run", ROOT / "configs/gpt.yaml"], 2, "needs torch, which is not installed"),
        (["run", ROOT / "examples/scripts/plain.py"], 2, "needs torch, which is not installed"),
        (["doctor"], 1, "FAIL  torch"),
    ],
)
def test_commands_without_torch(arguments, status, said, tmp_path):
    command = [sys.executable, "-c", WITHOUT, "torch", *arguments]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert said in done.stdout + done.stderr
    assert "Traceback" not in done.stderr
    assert done.returncode == status


@pytest.mark.parametrize("package", ["numpy", "jinja2"])
def test_a_missing_package_is_named(package, tmp_path):
    command = [sys.executable, "-c", WITHOUT, package, "diff", TRACE, TRACE, "--report", "r.html"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert done.stderr == f"this command needs {package}, which is not installed\n"
    assert done.returncode == 2


def test_a_machine_without_a_compiler_gets_an_error_and_no_verdict(tmp_path):
    script = ROOT / "examples/scripts/fine_tune.py"
    done = subprocess.run(
        [sys.executable, "-m", "gradaudit", "run", script],
        env=os.environ | {"CXX": "no-such-compiler", "TORCHINDUCTOR_CACHE_DIR": str(tmp_path)},
        capture_output=True,
        text=True,
    )
    assert "torch.compile needs a C and C++ compiler" in done.stderr
    assert (done.returncode, done.stdout) == (2, "")


@pytest.mark.parametrize(
    ("nvcc", "setting", "wanted"),
    [
        ("13.0", "", []),
        ("12.2", "", ["cuda-toolkit[nvcc,cccl,cudart,crt,nvvm]==13.0.*"]),
        ("11.8", "OFF", []),
    ],
)
def test_a_build_asks_for_nvidias_compiler_only_if_it_needs_one(
    nvcc, setting, wanted, tmp_path, monkeypatch
):
    backend = runpy.run_path(str(ROOT / "cmake/build_backend.py"))
    program(tmp_path / "bin/nvcc", f"echo release {nvcc}")
    monkeypatch.delenv("CUDACXX", raising=False)
    monkeypatch.setenv("CUDA_HOME", str(tmp_path))
    monkeypatch.setenv("GRADAUDIT_CUDA", setting)
    assert backend["_further_requirements"]() == wanted


def program(path, script):
    path.parent.mkdir(exist_ok=True)
    path.write_text(f"#!/bin/sh\n{script}")
    path.chmod(0o755)


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("nvcc"), reason="there is no nvcc")
def test_a_gpu_that_nvcc_does_not_know_takes_the_ptx(tmp_path, monkeypatch):
    program(tmp_path / "bin/nvidia-smi", "echo 8.6; echo 99.9; echo 6.1")
    monkeypatch.setenv("PATH", str(tmp_path / "bin"), prepend=os.pathsep)
    monkeypatch.delenv("CUDAARCHS", raising=False)
    command = ["cmake", "-S", ROOT, "-B", tmp_path / "build", "-DGRADAUDIT_PYTHON=OFF"]
    assert "GPU code: 75-virtual;86-real;90-real\n" in subprocess.check_output(command, text=True)


def test_the_extension_needs_neither_torch_nor_the_systems_yaml_cpp():
    home = Path(gradaudit.__file__).parent
    [extension] = home.glob("_core*.so")
    libraries = subprocess.check_output(["ldd", extension], text=True).splitlines()
    assert any("libc.so" in line for line in libraries)
    assert not any("libtorch" in line or "libc10" in line for line in libraries)
    assert all(str(home) in line for line in libraries if "yaml" in line)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("tool", "way"),
    [("pip", "folder"), ("pip", "git"), ("pip", "editable"), ("uv", "sdist"), ("uv", "wheel")],
)
def test_it_installs_without_torch_and_works_once_there_is_one(tool, way, tmp_path):
    venv.create(tmp_path / "env", with_pip=True)
    python = tmp_path / "env/bin/python"
    environment = os.environ | {
        "CCACHE_BASEDIR": str(tmp_path.parents[2]),
        "XDG_CACHE_HOME": str(tmp_path.parent),  # The cases share one shim.
        "CCACHE_DIR": os.environ.get("CCACHE_DIR", str(Path.home() / ".cache/ccache")),
    }

    def run(*command):
        return subprocess.check_output(command, cwd=tmp_path, text=True, env=environment)

    source = {"git": [f"git+{ROOT.as_uri()}"], "editable": ["-e", ROOT]}.get(way, [ROOT])
    if way in ("sdist", "wheel"):
        run(sys.executable, "-m", "uv", "build", f"--{way}", "--out-dir", tmp_path, ROOT)
        source = list(tmp_path.glob("gradaudit-*"))
    if tool == "pip":
        run(python, "-m", "pip", "install", "--no-deps", *source)
    else:
        run(sys.executable, "-m", "uv", "pip", "install", "--python", python, "--no-deps", *source)
    assert '"verdict"' in run(python, "-m", "gradaudit", "schema", "report")

    # It borrows torch, and its own gradaudit comes first.
    [site] = tmp_path.glob("env/lib/python*/site-packages")
    (site / "torch.pth").write_text(sysconfig.get_path("purelib"))
    assert str(site) in run(python, "-c", "from gradaudit import _core; print(_core.__file__)")
    assert "FAIL" not in run(python, "-m", "gradaudit", "doctor")
