"""Loops that capture by themselves, and never call `run.capture`."""

import pytest
import torch
from torch.nn import functional as F

import gradaudit
from loops import assert_bitwise, batches, loop, mlp, sgd, where

pytestmark = pytest.mark.cuda


def whole_step(*, restore=True, refresh=True, branch=True, watch_first=True):
    def train(run):
        model = mlp().cuda()
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        if watch_first:
            run.watch(model, optimizer)
        static_x, static_y = next(batches("cuda"))

        def step():
            optimizer.zero_grad()
            F.cross_entropy(model(static_x), static_y).backward()
            optimizer.step()

        if not (branch and run.is_reference):
            saved = {name: value.clone() for name, value in model.state_dict().items()}
            stream = torch.cuda.Stream()
            stream.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(stream):
                step()
            graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(graph):
                step()
            if restore:
                model.load_state_dict(saved)
            step = graph.replay
        run.watch(model, optimizer)

        for x, y in batches("cuda"):
            with run.step():
                static_y.copy_(y)
                static_x = static_x.copy_(x) if refresh else x
                step()

    return train


def test_torch_cuda_graph():
    report = gradaudit.audit(whole_step())
    assert_bitwise(report)
    assert report.coverage["replays"] == 6
    assert report.coverage["not_checked"] == []


def test_a_warm_up_that_trained():
    report = gradaudit.audit(whole_step(restore=False))
    assert where(report) == (0, "fc1.weight", "state")
    assert report.findings[0].cause == "start_state"


def test_an_input_that_is_not_refreshed():
    assert where(gradaudit.audit(whole_step(refresh=False)))[1:] == ("model", "input")


def test_a_reference_that_captures_too_proves_nothing():
    report = gradaudit.audit(whole_step(branch=False))
    assert report.verdict == "inconclusive"
    assert "run.is_reference" in str(report)


def test_watching_after_the_capture_still_compares_state():
    report = gradaudit.audit(whole_step(watch_first=False))
    assert_bitwise(report)
    assert "came after a capture" in str(report)


def test_make_graphed_callables():
    def train(run):
        model = mlp().cuda()
        optimizer = sgd(model.parameters())
        run.watch(model, optimizer)
        if not run.is_reference:
            torch.cuda.make_graphed_callables(model, (torch.zeros(5, 8, device="cuda"),))
        for x, y in batches("cuda"):
            with run.step():
                optimizer.zero_grad()
                F.cross_entropy(model(x), y).backward()
                optimizer.step()

    report = gradaudit.audit(train)
    assert_bitwise(report)
    assert (report.coverage["replays"], report.coverage["sites"]) == (12, 32)


def test_an_error_between_capture_begin_and_capture_end():
    def train(run):
        x = run.probe(torch.ones(2, device="cuda"), "x")
        if not run.is_reference:
            torch.cuda.set_stream(torch.cuda.Stream())
            graph = torch.cuda.CUDAGraph()
            graph.capture_begin()
            x.sum().item()

    assert gradaudit.audit(train).findings[0].cause == "not_capturable"
    assert_bitwise(gradaudit.audit(whole_step()))


def test_a_busy_capture_stream_does_not_disturb_the_first_replays_draws():
    def train(run):
        x = torch.ones(4096, device="cuda")
        run.watch(x=x)

        def step():
            torch.cuda._sleep(200_000_000)  # The capture's stream would wake meanwhile.
            x.add_(torch.rand_like(x))

        call = step
        for index in range(3):
            with run.step():
                if index == 1 and not run.is_reference:
                    graph = torch.cuda.CUDAGraph()
                    with torch.cuda.stream(torch.cuda.Stream()):
                        torch.cuda._sleep(100_000_000)
                        graph.capture_begin()
                        step()
                        graph.capture_end()
                    call = graph.replay
                call()

    assert_bitwise(gradaudit.audit(train))


@pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="this torch has no TorchScript")
def test_what_a_fuser_allocates_within_a_capture_is_not_freed_memory():
    def scripted():
        layers = torch.nn.Linear(8, 32), torch.nn.SiLU(), torch.nn.Linear(32, 4)
        return torch.nn.Sequential(torch.jit.script(torch.nn.Sequential(*layers)))

    gradaudit.audit(loop(model=scripted)).assert_ok()


def test_a_copy_from_the_host_gets_its_own_fix():
    train = loop(loss=lambda parts, x, _: parts.model(x)[:, [2, 0]].sum())
    [finding] = gradaudit.audit(train).findings
    assert finding.cause == "not_capturable"
    assert "a list as an index" in finding.fix
