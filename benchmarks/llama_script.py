"""The script that script_audits.py times. It knows nothing of gradaudit."""

import argparse

import torch
from torch.nn import functional as F

from architectures import ARCHITECTURES, SIZES, batch_for

parser = argparse.ArgumentParser()
parser.add_argument("size", choices=SIZES)
parser.add_argument("--compile", action="store_true")
parser.add_argument("--log", action="store_true", help="a change that alters no tensor")
parser.add_argument("--keep-gradients", action="store_true", help="a mistake")
parser.add_argument("--sum", action="store_true", help="another mistake")
options = parser.parse_args()

device = "cuda" if torch.cuda.is_available() else "cpu"
model = ARCHITECTURES["Llama"](SIZES[options.size]).to(device)
optimizer = torch.optim.AdamW(model.parameters(), lr=3e-4)
forward = torch.compile(model) if options.compile else model
for _ in range(4):
    tokens, labels = (part.to(device) for part in batch_for("Llama", SIZES[options.size]))
    with torch.autocast(device, torch.bfloat16):
        logits = forward(tokens)
    reduction = "sum" if options.sum else "mean"
    loss = F.cross_entropy(logits.float().flatten(0, 1), labels.flatten(), reduction=reduction)
    loss.backward()
    if options.log:
        print(loss.item())
    optimizer.step()
    if not options.keep_gradients:
        optimizer.zero_grad()
