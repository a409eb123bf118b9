"""Writes a script that shows a finding in one module, without gradaudit."""

import json
import pprint
import shutil
import subprocess
import sys
import textwrap
from functools import partial
from pathlib import Path
from typing import Any

from gradaudit._errors import ConfigError
from gradaudit._files import write_text
from gradaudit._interventions.saved_calls import file_of
from gradaudit._native import core
from gradaudit._report.report import Finding, Repro
from gradaudit._runners.choice import Runners
from gradaudit._runners.scripts.script import Script
from gradaudit._runners.setup import Loop, Loops, Setup
from gradaudit._torch import source

_TEMPLATE = source.PACKAGE / "_torch" / "repro_script.py"
_SIDES = {"reference": core.Role.REFERENCE, "candidate": core.Role.CANDIDATE}
_CAUSES = ("wrong_forward", "wrong_backward", "nonfinite", "grad_missing")
_BACKENDS = {"dynamo": "eager", "aot_autograd": "aot_eager"}


def reproduce(setup: Setup, runners: Runners, finding: Finding, folder: Path) -> Repro:
    """It tries the module of the finding, and then those around it, until one shows the fault."""
    if finding.cause not in _CAUSES or finding.site is None or finding.step is None:
        raise ConfigError(f"no repro was written: one module alone cannot show {finding.cause}")
    modules = _modules_around(finding.site)
    for role in _SIDES.values():
        plan = core.RunPlan(role)
        plan.stage, plan.last_step, plan.saved_calls = core.Stage.NONE, finding.step, modules
        runners.answer(setup, plan)

    draft = setup.scratch / "repro"
    draft.mkdir(exist_ok=True)
    problems = []
    for number, module in enumerate(modules):
        files = {side: file_of(setup.scratch, role, number) for side, role in _SIDES.items()}
        reasons = [file.with_suffix(".txt") for file in files.values()]
        if reason := next((r.read_text() for r in reasons if r.exists()), None):
            problems.append(f"{module} cannot be pickled: {reason}")
        elif all(file.exists() for file in files.values()):
            for side, file in files.items():
                file.replace(draft / f"{side}.pt")
            script = _script(_settings(setup, runners.loops, finding, module))
            write_text(draft / "repro.py", script)
            is_inductors = finding.evidence.get("stage") == "inductor"
            status, last_line = _try(draft / "repro.py", bisects=False)
            if status == 1:
                advice = _try(draft / "repro.py", bisects=True)[1] if is_inductors else ""
                return _deliver(script, advice, draft, folder)
            outcome = f"raises {last_line}" if status else "shows no more than rounding"
            problems.append(f"{module} alone {outcome}")
    raise ConfigError(f"no repro was written: {'; '.join(problems) or 'no module holds that site'}")


def _modules_around(site: str) -> list[str]:
    """Some of them may be no modules, such as a parameter's own name."""
    parts = site.partition("[")[0].split(".")
    return list(dict.fromkeys([*(".".join(parts[:n]) for n in range(len(parts), 0, -1)), "model"]))


def _settings(setup: Setup, loops: Loops, finding: Finding, module: str) -> dict[str, Any]:
    stage, given = finding.evidence.get("stage"), setup.config.compile
    arguments = {
        k: v for k, v in json.loads(given.text if given else "{}").items() if v is not None
    }
    if stage in _BACKENDS:
        arguments = {"backend": _BACKENDS[stage]}
    files = {"reference": _file_of(loops.reference), "candidate": _file_of(loops.train)}
    folders = [str(Path(file).parent) for some in files.values() for file in some.values()]
    folders += [str(Path(entry).absolute()) for entry in sys.path if source.is_users(entry)]
    return {
        "module": module,
        "compile": None if stage is None else arguments,
        "files": files,
        "folders": list(dict.fromkeys(folders)),
    }


def _file_of(loop: Loop) -> dict[str, str]:
    """Under the name by which a pickle knows its classes."""
    if isinstance(loop, Script):
        return {"__main__": str(loop.path)}
    while isinstance(loop, partial):
        loop = loop.func
    file = getattr(sys.modules.get(loop.__module__), "__file__", None)
    return {loop.__module__: file} if file and "." not in loop.__module__ else {}


def _script(settings: dict[str, Any]) -> str:
    text = pprint.pformat(settings, width=100, sort_dicts=False)
    blank = "SETTINGS: dict[str, Any] = {}"
    return _TEMPLATE.read_text().replace(blank, blank.removesuffix("{}") + text).rstrip()


def _try(script: Path, *, bisects: bool) -> tuple[int, str]:
    """Its exit status, and its last line."""
    command = [sys.executable, str(script), *(["--bisect"] if bisects else [])]
    done = subprocess.run(
        command,
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        errors="replace",
        check=False,
    )
    said = (done.stdout if done.returncode in (0, 1) else done.stderr).strip().rpartition("\n")[2]
    return (
        done.returncode,
        f"PyTorch's bisector failed: {said}" if bisects and done.returncode != 1 else said,
    )


def _deliver(script: str, advice: str, draft: Path, folder: Path) -> Repro:
    folder.mkdir(parents=True, exist_ok=True)
    for side in _SIDES:
        shutil.move(draft / f"{side}.pt", folder / f"{side}.pt")
    comment = "".join(f"# {line}\n" for line in textwrap.wrap(core.printable(advice), 98))
    write_text(folder / "repro.py", comment + script)
    return Repro(folder / "repro.py", advice)
