"""Fine-tunes a small model. With --compile, two mistakes make its loss worse."""

import argparse

import torch
from torch import nn

parser = argparse.ArgumentParser()
parser.add_argument("--compile", action="store_true")
options = parser.parse_args()
torch.manual_seed(0)

noise = 0.5  # On the hidden layer. It fades as training goes on.


@torch.compiler.allow_in_graph
def add_noise(x: torch.Tensor) -> torch.Tensor:
    return x + noise * torch.randn_like(x)


class Model(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.hidden = nn.Linear(16, 32)
        self.head = nn.Linear(32, 1)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        x = self.hidden(x).tanh()
        return self.head(add_noise(x) if self.training else x)


truth = Model().eval().requires_grad_(False)
checkpoint = {name: 0.9 * weight for name, weight in truth.state_dict().items()}

model = Model()
if options.compile:
    model = torch.compile(model)
model.load_state_dict(checkpoint, strict=False)
optimizer = torch.optim.SGD(model.parameters(), lr=0.02)

for _ in range(50):
    x = torch.randn(64, 16)
    loss = nn.functional.mse_loss(model(x), truth(x))
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    noise *= 0.9
print(f"loss {loss.item():.4f}")
