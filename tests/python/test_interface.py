"""Whatever has been released keeps its name. Add to these lists, and never take from them."""

import inspect
import re
from operator import attrgetter

import pytest
import torch

import gradaudit
from gradaudit._cli import main
from gradaudit._native import core
from loops import decay_rate_at_step_4, loop

CALLS = {
    "audit": lambda train, *, reference=None, config=None, **settings: None,
    "aten_graphs": lambda fn, args=(), kwargs=None, *, decompositions=(), partition="default": None,
    "check_derivative": lambda function, /, *args, **kwargs: None,
    "guard": lambda fast_step, *, reference, watch, every=1000, on_failure="warn", **settings: None,
    "inspect_graph": lambda cuda_graph: None,
    "load_trace": lambda path, *, rank=0: None,
    "Run.watch": lambda self, /, *objects, **named: None,
    "Run.capture": lambda self, fn: None,
    "Run.probe": lambda self, tensor, name: None,
    "Run.step": lambda self: None,
    "Run.begin_step": lambda self: None,
    "Run.end_step": lambda self: None,
    "Report.assert_ok": lambda self: None,
    "Report.to_dict": lambda self: None,
    "Report.write": lambda self, path: None,
    "Report.write_tensorboard": lambda self, folder: None,
    "Probe": lambda keep="values", when="capture", *, capacity=12288, replays=None: None,
    "Probe.__call__": lambda self, tensor, name: None,
    "Probe.grad": lambda self, tensor, name: None,
    "Probe.accumulated_grad": lambda self, tensor, name: None,
    "Probe.branch": lambda self, tensor, name: None,
    "Probe.read": lambda self, stream=None: None,
    "Probe.close": lambda self: None,
    "Observation.tensor": lambda self: None,
}

FLAGS = {
    "run": "--backend --device --report --tensorboard --dump-graphs",
    "record": "-o --config --steps --noise",
    "diff": "--config --report --tensorboard",
    "doctor": "--help",
    "schema": "--help",
}

WORDS = {
    "train: %s": "a.py:train a.b:train {script:[a.py,--graphs]}",
    "reference: %s": "a.py:train {script:[a.py]}",
    "check: %s": "parity accumulation",
    "backend: %s": "auto cuda_graph replay compile reduce-overhead eager",
    "compile: {%s}": "backend:eager dynamic:true fullgraph:true mode:default options:{a:1}",
    "device: %s": "auto cpu cuda",
    "%s": "seed:1 warmup:1 grad_attribute:main_grad steps:{from:0,to:8}",
    "deterministic: %s": "auto true false",
    "tolerance: %s": "auto exact {relative:1e-3} {rtol:1e-5,atol:1e-8}",
    "probes: [{match: a, %s}]": "skip:true tolerance:exact",
    "probes: [{match: [a, b], kinds: [%s]}]": """input value grad param_grad accumulated_grad
        final_grad state""",
    "allow: [{cause: %s, match: a}]": """not_capturable start_state stale_input frozen_scalar
        frozen_branch rebound_tensor freed_tensor overwritten_buffer uncaptured_work randomness
        nondeterministic grad_missing grad_not_zeroed micro_batch_lost micro_batch_weights
        grad_scaled grad_modified batch_statistics ranks_disagree nonfinite wrong_forward
        wrong_backward wrong_update""",
}


def lacking(thing, names):
    return [name for name in names.split() if not hasattr(thing, name)]


@pytest.mark.parametrize("name", CALLS)
def test_calls(name):
    now = inspect.signature(attrgetter(name)(gradaudit)).parameters
    released = inspect.signature(CALLS[name]).parameters
    for place, old in enumerate(released.values()):
        new = now[old.name]
        assert new.kind == old.kind
        assert old.default is old.empty or new.default == old.default
        assert old.kind > old.VAR_POSITIONAL or list(now).index(old.name) == place
    assert all(now[new].default is not inspect.Parameter.empty for new in now.keys() - released)


@pytest.mark.parametrize("command", FLAGS)
def test_flags(command, capsys):
    with pytest.raises(SystemExit, match="0"):
        main([command, "--help"])
    assert set(FLAGS[command].split()) <= set(re.findall(r"-[-\w]+", capsys.readouterr().out))


@pytest.mark.parametrize("template", WORDS)
def test_config_keys_and_words(template):
    for word in WORDS[template].split():
        spaced = word if word.endswith(":train") else word.replace(":", ": ")
        core.Config().read_settings(template % spaced, "sample")
    with pytest.raises(gradaudit.ConfigError):
        core.Config().read_settings(template % "[[unheard_of]]", "sample")


def test_fields_of_a_report():
    def train(run):
        assert not lacking(run, "device is_reference")
        loop(before_step=decay_rate_at_step_4)(run)

    report = gradaudit.audit(train, device="cpu")
    shared = "verdict bitwise sensitivity findings notes coverage"
    assert not lacking(report, shared)
    fields = report.to_dict()
    assert {"format", *shared.split()} <= fields.keys()
    assert {"steps", "sites", "replays", "not_checked"} <= fields["coverage"].keys()
    of_finding = "cause step site kind rank source message fix evidence"
    assert not lacking(report.findings[0], of_finding)
    assert set(of_finding.split()) <= fields["findings"][0].keys()


def test_fields_of_an_observation():
    with gradaudit.Probe(when="always") as probe:
        probe(torch.ones(2), name="x")
        [seen] = probe.read()
    assert not lacking(seen, "name kind graph replay invocation order shape dtype")
    assert not lacking(seen, "hash norm largest nans infinities")


def test_errors():
    assert issubclass(gradaudit.TraceError, gradaudit.ConfigError)
    assert issubclass(gradaudit.ConfigError, ValueError)
