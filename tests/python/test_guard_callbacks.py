"""The guard's callbacks, on the real trainers. `make test-all` runs these."""

import importlib
import pickle
from collections import defaultdict

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import gradaudit

pytestmark = [
    pytest.mark.slow,
    pytest.mark.filterwarnings("error::gradaudit.GuardWarning"),
    pytest.mark.usefixtures("_precision_restored"),  # On a GPU, compiling trainers turn on TF32.
]


class Net(nn.Module):
    """Once it is `spoiled`, its compiled code has a backward that eager has not."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.body = nn.Sequential(nn.Linear(8, 16), nn.BatchNorm1d(16), nn.Dropout(0.2))
        self.head = nn.Linear(16, 4)
        self.register_buffer("spoiled", torch.zeros(()))

    def forward(self, x, labels):
        hidden = self.body(x)
        if torch.compiler.is_compiling():
            hidden = hidden + (hidden - hidden.detach()) * self.spoiled
        return {"loss": F.cross_entropy(self.head(hidden), labels)}


def rows():
    generator = torch.Generator().manual_seed(0)
    return [{"x": x, "labels": x[:4].argmax()} for x in torch.randn(96, 8, generator=generator)]


def with_trainer(callbacks, folder, spoiled_from=None, resume=None, device="cpu"):
    import transformers

    class Counting(transformers.Trainer):
        tokens = 0

        def compute_loss(self, model, inputs, *args, **kwargs):
            self.tokens += len(inputs["x"])
            self.seen["sizes"].append(len(inputs["x"]))
            model.spoiled.fill_(self.state.global_step >= (spoiled_from or 99))
            return super().compute_loss(model, inputs, *args, **kwargs)

    arguments = transformers.TrainingArguments(
        str(folder),
        per_device_train_batch_size=4,
        gradient_accumulation_steps=2,
        max_steps=10,
        learning_rate=0.01,
        logging_steps=2,
        save_steps=5,
        torch_compile=True,
        torch_compile_backend="aot_eager",
        report_to="none",
        disable_tqdm=True,
        use_cpu=device == "cpu",
    )
    trainer = Counting(Net(), arguments, train_dataset=rows(), callbacks=callbacks)
    trainer.seen = defaultdict(list)
    trainer.train(resume)
    losses = [entry.get("loss") for entry in trainer.state.log_history]
    return trainer.model.state_dict(), (trainer.tokens, trainer.seen, losses)


def with_lightning(
    callbacks,
    folder,
    spoiled_from=None,
    package="lightning",
    manual_every=None,
    skips=False,
    device="cpu",
):
    lightning = importlib.import_module(package)

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.automatic_optimization = not manual_every
            self.net = Net()
            self.net.compile(backend="aot_eager")
            self.losses = []

        def training_step(self, batch, number):
            self.net.spoiled.fill_(self.global_step >= (spoiled_from or 99))
            loss = self.net(**batch)["loss"]
            self.log("loss", loss, on_epoch=True, reduce_fx="sum")
            self.losses.append(loss.item())
            if manual_every:
                self.manual_backward(loss)
            if manual_every and (number + 1) % manual_every == 0:
                self.optimizers().step()
                self.optimizers().zero_grad()
                self.lr_schedulers().step()
            return None if skips and number % 2 else loss

        def configure_optimizers(self):
            optimizer = torch.optim.AdamW(self.parameters(), lr=0.01)
            return [optimizer], [torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)]

    module = Module()
    trainer = lightning.Trainer(
        default_root_dir=folder,
        accelerator=device,
        max_steps=10,
        accumulate_grad_batches=1 if manual_every else 2,
        enable_progress_bar=False,
        callbacks=callbacks,
    )
    trainer.fit(module, torch.utils.data.DataLoader(rows(), batch_size=4, shuffle=True))
    metrics = {name: value.item() for name, value in trainer.callback_metrics.items()}
    return module.state_dict(), (module.losses, metrics, trainer.fit_loop.state_dict())


TRAINERS = {
    "Trainer": ("huggingface", with_trainer, {}),
    "Lightning": ("lightning", with_lightning, {}),
    "manual": ("lightning", with_lightning, {"manual_every": 1}),
    "pytorch_lightning": ("pytorch_lightning", with_lightning, {"package": "pytorch_lightning"}),
}


def callback_of(home, **settings):
    return importlib.import_module(f"gradaudit.{home}").GuardCallback(**settings)


@pytest.mark.parametrize("name", TRAINERS)
def test_a_late_fault_is_reported_and_the_run_is_as_without_the_guard(name, tmp_path, device):
    home, train, options = TRAINERS[name]
    options = {**options, "device": device}
    callback = pickle.loads(pickle.dumps(callback_of(home, every=3, on_failure=id)))
    weights, notes = train([callback], tmp_path / "guarded", 7, **options)
    assert [report.verdict for report in callback.reports] == ["pass", "pass", "fail"]
    finding = callback.reports[-1].findings[0]
    assert finding.step == 9
    assert "body" in finding.site
    expected, own_notes = train([], tmp_path / "plain", 7, **options)
    torch.testing.assert_close(weights, expected, rtol=0, atol=0)
    assert notes == own_notes


def test_with_manual_optimization_each_micro_batch_is_checked_up_to_the_update(tmp_path):
    callback = callback_of("lightning", every=6)
    with_lightning([callback], tmp_path, manual_every=2)
    assert [report.verdict for report in callback.reports] == ["pass", "pass"]
    assert "test_guard_callbacks.py:with_lightning.<locals>.Module.training_step" in str(
        callback.reports[0]
    )


def test_a_step_without_a_backward_is_no_pass(tmp_path):
    callback = callback_of("lightning", every=6)
    with pytest.warns(gradaudit.GuardWarning, match="training_step returned None"):
        with_lightning([callback], tmp_path, 1, skips=True)
    assert not callback.reports


def test_a_resumed_run_checks_the_same_steps(tmp_path):
    with_trainer([], tmp_path)
    callback = callback_of("huggingface", every=4, on_failure="raise")
    with pytest.raises(AssertionError, match="live call 8"):
        with_trainer([callback], tmp_path, 1, str(tmp_path / "checkpoint-5"))
    assert len(callback.reports) == 1


@pytest.mark.parametrize("home", ["huggingface", "lightning"])
def test_a_bad_setting_is_refused_before_any_training(home):
    with pytest.raises(gradaudit.ConfigError, match="tolerance"):
        callback_of(home, tolerance="tight")
