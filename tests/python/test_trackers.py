"""Runs of a script start no job in an experiment tracker. `make test-all` runs these."""

import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

import gradaudit

pytestmark = pytest.mark.slow

TRAINING = """
import torch
model = torch.nn.Linear(4, 1)
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
for step, x in enumerate(torch.randn(3, 8, 4)):
    loss = model(x).square().mean()
    loss.backward()
    optimizer.step()
    log(loss.item(), step)
"""

STARTS = {
    "wandb": """
import wandb
wandb.login(key="0" * 40)
run = wandb.init(project="p", mode="online", config={"rate": 0.1})
assert run.config.rate == 0.1
log = lambda loss, step: wandb.log({"loss": loss}, step=step)
""",
    "mlflow": """
import mlflow
mlflow.set_tracking_uri(SERVER)
mlflow.set_experiment("e")
mlflow.start_run()
log = lambda loss, step: mlflow.log_metric("loss", loss, step=step)
""",
    "mlflow's client": """
from mlflow.tracking import MlflowClient
client = MlflowClient(tracking_uri=SERVER)
run = client.create_run(client.create_experiment("e"))
log = lambda loss, step: client.log_metric(run.info.run_id, "loss", loss, step=step)
""",
}


@pytest.fixture
def server():
    class Refusing(BaseHTTPRequestHandler):
        def do_GET(self):
            self.server.asked.append(self.path)
            self.send_error(400)

        def do_POST(self):
            self.do_GET()

    with HTTPServer(("127.0.0.1", 0), Refusing) as server:
        server.asked = []
        threading.Thread(target=server.serve_forever).start()
        yield server
        server.shutdown()


@pytest.mark.parametrize("tracker", STARTS)
def test_a_server_that_the_script_names_hears_nothing(tracker, server, tmp_path, monkeypatch):
    address = f"http://127.0.0.1:{server.server_port}"
    monkeypatch.setenv("WANDB_BASE_URL", address)
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    monkeypatch.chdir(tmp_path)
    (tmp_path / "train.py").write_text(f"SERVER = {address!r}{STARTS[tracker]}{TRAINING}")
    settings = {"backend": "compile", "compile": {"backend": "eager"}, "device": "cpu"}
    gradaudit.audit({"script": ["train.py"]}, **settings).assert_ok()
    assert server.asked == []
    assert [path.name for path in tmp_path.iterdir()] == ["train.py"]
