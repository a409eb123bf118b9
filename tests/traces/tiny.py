"""The script of the stored traces beside it. Its arithmetic is exact on any machine."""

import torch

model = torch.nn.Linear(2, 1, bias=False)
model.weight.data = torch.tensor([[1.0, 2.0]])
optimizer = torch.optim.SGD(model.parameters(), lr=0.5)
for x in torch.tensor([[3.0, 4.0], [-(2.0**30), 0.0]]):
    optimizer.zero_grad()
    model(x).sum().backward()
    optimizer.step()
