"""Trains a GPT on its own text, and evaluates between steps. It knows nothing of gradaudit."""

import argparse
from pathlib import Path

import torch
from transformers import GPT2Config, GPT2LMHeadModel

parser = argparse.ArgumentParser()
parser.add_argument("--accumulate", type=int, default=1)
parser.add_argument("--clear-early", action="store_true", help="a mistake, with --accumulate")
options = parser.parse_args()

LENGTH, ROWS = 32, 8 // options.accumulate
device = "cuda" if torch.cuda.is_available() else "cpu"
text = torch.tensor(list(Path(__file__).read_bytes())).unfold(0, LENGTH, 1)
draws = {"train": torch.Generator().manual_seed(1), "test": torch.Generator().manual_seed(2)}
rates = {"attn_pdrop": 0, "embd_pdrop": 0, "resid_pdrop": 0}
model = GPT2LMHeadModel(GPT2Config(vocab_size=256, n_embd=64, n_layer=2, n_head=2, **rates))
optimizer = torch.optim.AdamW(model.to(device).parameters(), lr=1e-3)


def next_loss(split: str) -> torch.Tensor:
    rows = text[torch.randint(len(text), (ROWS,), generator=draws[split])].to(device)
    return model(rows, labels=rows, use_cache=False).loss


for step in range(100):
    if step % 2 == 0:
        model.eval()
        with torch.no_grad():
            print(step, sum(next_loss("test").item() for _ in range(3)) / 3)
        model.train()
        torch.save(model.state_dict(), "characters.pt")
    for _ in range(options.accumulate):
        if options.clear_early:
            optimizer.zero_grad()
        (next_loss("train") / options.accumulate).backward()
    torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    optimizer.zero_grad()
