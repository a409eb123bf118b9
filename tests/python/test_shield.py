"""A run of a script sees its own changes to files, and nobody else does."""

import os
import pickle
import signal
import subprocess
import sys
import textwrap
import time
from pathlib import Path

import pytest

import file_walk
import gradaudit
from gradaudit._cli import main
from gradaudit._runners.scripts import shield
from gradaudit._runners.scripts.script import Script

ENTER = """
import os, pickle, sys
pickle.loads(bytes.fromhex(sys.argv[1])).enter()
os.execvp(sys.argv[2], sys.argv[2:])
"""


def snapshot(folder):
    def facts(path):
        status = path.lstat()
        content = path.read_bytes() if path.is_file() else None
        return status.st_mode, status.st_mtime_ns, status.st_ctime_ns, content

    return {path: facts(path) for path in [folder, *folder.rglob("*")]}


@pytest.fixture
def home(tmp_path):
    file_walk.fill(tmp_path / "home")
    return tmp_path / "home"


@pytest.fixture
def shielded(tmp_path, home):
    def command(*words):
        script = Script(home / "train.py", (), home)
        guard = shield.for_run(script, shield.empty_store(tmp_path), [])
        return [sys.executable, "-c", ENTER, pickle.dumps(guard).hex(), *map(str, words)]

    return command


@pytest.fixture
def python(shielded, home):
    def run(code):
        before = snapshot(home)
        command = shielded(sys.executable, "-c", textwrap.dedent(code))
        said = subprocess.check_output(command, cwd=home, text=True)
        assert snapshot(home) == before
        return said.split()

    return run


@pytest.mark.parametrize("seed", range(40))
def test_a_run_sees_what_it_would_without_the_shield(tmp_path, home, shielded, seed):
    file_walk.fill(tmp_path / "twin")
    before = snapshot(home)
    walk = [sys.executable, "-S", file_walk.__file__]
    plain = subprocess.check_output([*walk, tmp_path / "twin", str(seed)], text=True)
    assert subprocess.check_output(shielded(*walk, home, seed), text=True) == plain
    assert snapshot(home) == before


def test_other_programs_are_shielded_too(shielded, home):
    before = snapshot(home)
    lines = """
        sed -i s/depth/height/ a; cp -a b copy; mv b moved; rm -r moved/b; touch -d 2001-01-01 a
        printf '#!/bin/sh\\ncat a' > new; chmod +x new; ./new; echo; find . -type f | sort
    """
    said = subprocess.check_output(shielded("sh", "-ec", lines), cwd=home, text=True)
    assert said.splitlines() == [
        "at height 2",
        "./a",
        "./copy/a",
        "./copy/b/a",
        "./moved/a",
        "./new",
    ]
    assert snapshot(home) == before


def test_an_open_file_is_no_way_around(python):
    assert python("""
        import os
        file = os.open("a", os.O_RDONLY)
        os.fchmod(file, 0o600)
        os.utime(file, (0, 0))
        open(f"/proc/self/fd/{file}", "w").write("changed")
        open("/proc/self/cwd/b/a", "w").write("too")
        print(open("a").read(), open("b/a").read())
    """) == ["changed", "too"]


def test_sockets_threads_and_databases_work(python):
    assert python("""
        import multiprocessing, os, socket, sqlite3
        from concurrent.futures import ThreadPoolExecutor
        os.mkdir("d" * 80)
        server, client = socket.socket(socket.AF_UNIX), socket.socket(socket.AF_UNIX)
        server.bind("d" * 80 + "/socket"); server.listen(); client.connect("d" * 80 + "/socket")
        with multiprocessing.Manager() as manager:
            print(*manager.list(["shared"]))
        list(ThreadPoolExecutor(8).map(lambda n: open(f"b/{n}", "w").close(), range(200)))
        print(len(os.listdir("b")))
        sqlite3.connect("log.db").executescript("create table t(x); insert into t values (7);")
        print(*sqlite3.connect("log.db").execute("select x from t").fetchone())
    """) == ["shared", "203", "7"]


def test_a_cache_keeps_what_is_moved_into_it(python, tmp_path, monkeypatch):
    cache = tmp_path / "not yet [made]" / "hub"
    monkeypatch.setenv("HF_HOME", str(cache))
    python("""
        import os, shutil
        os.makedirs(cache := os.environ["HF_HOME"])
        os.rename("a", f"{cache}/file")
        shutil.move("b", f"{cache}/folder")
        os.symlink(os.getcwd(), f"{cache}/back")
        open(f"{cache}/back/new", "w").close()
    """)
    assert (cache / "file").read_text() == "at depth 2"
    assert (cache / "folder/b/a").read_text() == "at depth 0"


def test_a_cache_that_holds_the_script_is_shielded(python, tmp_path, monkeypatch):
    monkeypatch.setenv("TORCH_HOME", str(tmp_path))
    assert python("print(open('a', 'w').write('new'))") == ["3"]


@pytest.mark.parametrize(("end", "status"), [("exit 7", 7), ("kill -SEGV $$", -signal.SIGSEGV)])
def test_it_ends_as_the_command_does(shielded, end, status):
    assert subprocess.call(shielded("sh", "-c", end)) == status


@pytest.mark.parametrize("ending", [None, signal.SIGTERM, signal.SIGINT, signal.SIGKILL])
def test_nothing_is_left_running(shielded, ending):
    command = shielded("sh", "-c", "setsid sleep 600 & echo $!; read line")
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        line = Path(f"/proc/{int(process.stdout.readline())}/cmdline")
        if ending:
            process.send_signal(ending)
    for _ in range(600):
        if not (line.exists() and line.read_bytes()):
            return
        time.sleep(0.1)
    pytest.fail("it is still running")


SAVING = """
import os, shutil, sys, numpy, torch
from safetensors.torch import load_file, save_file
model = torch.nn.Linear(4, 4)
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
if os.path.exists("last.pt"):
    model.load_state_dict(torch.load("last.pt"))
shutil.rmtree("b")
for x in torch.utils.data.DataLoader(torch.randn(16, 4), batch_size=8, num_workers=1):
    model(x).square().sum().backward()
    optimizer.step()
    torch.save(model.state_dict(), "draft.pt")
    os.replace("draft.pt", "last.pt")
    save_file(model.state_dict(), "a")
    assert torch.equal(load_file("a")["bias"], model.bias)
    numpy.save("../elsewhere.npy", x.numpy())
"""


def test_an_audit_changes_no_file_and_no_run_resumes_from_another(tmp_path, home, monkeypatch):
    (home / "train.py").write_text(SAVING)
    monkeypatch.chdir(home)
    before = snapshot(tmp_path)
    train, reference = ({"script": ["train.py", word]} for word in "xy")
    gradaudit.audit(train, reference=reference, backend="eager", device="cpu").assert_ok()
    assert snapshot(tmp_path) == before


def test_of_a_recording_only_the_run_itself_writes(tmp_path, home, monkeypatch):
    (home / "train.py").write_text(SAVING)  # It cannot remove its folder twice.
    monkeypatch.chdir(home)
    monkeypatch.setattr("gradaudit._native.core.NOISE_RUNS", 2)
    assert main(["record", "-o", "trace", "--noise", "train.py"]) == 0
    assert gradaudit.load_trace("trace").noise_runs == 2
    assert sorted(os.listdir(home)) == ["a", "c", "last.pt", "trace", "train.py"]  # noqa: PTH208


def test_without_ptrace_no_script_is_run(shielded, home):
    (home / "train.py").write_text(SAVING)
    (home / "audit.yaml").write_text("train: {script: [train.py]}\nbackend: compile\n")
    # A process has one tracer, and the outer shield is that.
    command = shielded(sys.executable, "-m", "gradaudit", "run", home / "audit.yaml")
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 2
    assert "cannot keep train.py from changing your files (ptrace: " in done.stderr


@pytest.mark.parametrize(("ending", "status"), [(signal.SIGTERM, 143), (signal.SIGINT, 130)])
def test_a_stopped_audit_leaves_no_process_and_no_file(ending, status, tmp_path):
    scratch = tmp_path / "scratch"
    scratch.mkdir()
    (tmp_path / "train.py").write_text(
        "import os, time\nprint(os.getpid(), flush=True)\ntime.sleep(600)"
    )
    command = [sys.executable, "-m", "gradaudit", "run", "--device", "cpu", "train.py"]
    command = ["env", "--default-signal=INT", *command]  # A shell's background job ignores it.
    with subprocess.Popen(
        command, cwd=tmp_path, env={**os.environ, "TMPDIR": str(scratch)}
    ) as audit:
        while not (said := "".join(p.read_text() for p in scratch.glob("gradaudit-*/*/output"))):
            assert audit.poll() is None
            time.sleep(0.1)
        audit.send_signal(ending)
    assert audit.returncode == status
    assert not Path(f"/proc/{int(said)}").exists()
    assert not list(scratch.glob("gradaudit-*"))
