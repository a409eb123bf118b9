"""Trains a model of timm's on images that workers augment. It knows nothing of gradaudit."""

import argparse

import timm
import torch
from timm.data import create_transform
from timm.loss import LabelSmoothingCrossEntropy
from timm.optim import create_optimizer_v2
from timm.utils import ModelEmaV3
from torch.utils.data import DataLoader
from torchvision.datasets import FakeData

parser = argparse.ArgumentParser()
parser.add_argument("--accumulate", type=int, default=1)
parser.add_argument("--no-division", action="store_true", help="a mistake, with --accumulate")
options = parser.parse_args()

device = "cuda" if torch.cuda.is_available() else "cpu"
augment = create_transform(32, is_training=True, auto_augment="rand-m9", re_prob=0.25)
data = FakeData(256, (3, 40, 40), 10, augment)
loader = DataLoader(data, 16 // options.accumulate, shuffle=True, num_workers=2)
model = timm.create_model("vit_tiny_patch16_224", img_size=32, depth=2, num_classes=10).to(device)
average = ModelEmaV3(model)
optimizer = create_optimizer_v2(model, "adamw", lr=1e-3, weight_decay=0.05)
criterion = LabelSmoothingCrossEntropy()

for index, (images, labels) in enumerate(loader, start=1):
    loss = criterion(model(images.to(device)), labels.to(device))
    (loss if options.no_division else loss / options.accumulate).backward()
    if index % options.accumulate == 0:
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        average.update(model)
torch.save(average.module.state_dict(), "average.pt")
