"""Trains a classifier with Lightning. It knows nothing of gradaudit."""

import argparse

import lightning
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

parser = argparse.ArgumentParser()
parser.add_argument("--accumulate", type=int, default=1)
parser.add_argument("--compile", action="store_true")
parser.add_argument("--divide-again", action="store_true", help="a mistake, with --accumulate")
options = parser.parse_args()


class Classifier(lightning.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.net = nn.Sequential(nn.Linear(8, 32), nn.LayerNorm(32), nn.GELU(), nn.Linear(32, 4))

    def training_step(self, batch: list[torch.Tensor]) -> torch.Tensor:
        loss = nn.functional.cross_entropy(self.net(batch[0]), batch[1])
        return loss / options.accumulate if options.divide_again else loss

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters(), lr=1e-2)


lightning.seed_everything(0)
data = TensorDataset(torch.randn(64, 8), torch.randint(4, (64,)))
model = Classifier()
trainer = lightning.Trainer(
    max_epochs=1,
    devices=1,
    accumulate_grad_batches=options.accumulate,
    gradient_clip_val=1.0,
    logger=False,
    enable_checkpointing=False,
)
trainer.fit(
    torch.compile(model) if options.compile else model,
    DataLoader(data, batch_size=16 // options.accumulate),
)
