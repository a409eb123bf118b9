"""Records a script within the test's process, which is seconds quicker than the command."""

import json
import sys
from contextlib import ExitStack
from unittest import mock

from gradaudit._audit.recording import plans
from gradaudit._native import core
from gradaudit._runners.scripts.runner import ScriptRunner
from gradaudit._runners.setup import prepare
from loops import ROOT

PLAIN = ROOT / "examples/scripts/plain.py"


def record(path, *arguments, script=PLAIN, noise=False, **settings):
    with ExitStack() as stack:
        setup, loops = prepare(None, {"train": {"script": [script, *arguments]}, **settings}, stack)
        stack.enter_context(mock.patch.multiple(sys, argv=[], path=list(sys.path)))
        recording = core.Recording.create(path, setup.config, json.dumps({}), 1)
        for number, plan in enumerate(plans(setup.config.seed, noise=noise)):
            writer = core.RunWriter(recording.folder(0, number))
            ScriptRunner(setup, loops.train, writer).answer(plan)
    return path
