"""A Llama on Liger's kernels against the stock one: python benchmarks/fused_kernels.py

It needs a GPU and `pip install liger-kernel`. The second audit has one norm's gain off by 2%.
"""

from functools import partial

import torch
from liger_kernel.ops.cross_entropy import LigerCrossEntropyFunction
from liger_kernel.ops.rms_norm import LigerRMSNormFunction
from liger_kernel.ops.swiglu import LigerSiLUMulFunction
from torch.nn import functional as F

import gradaudit
from architectures import ARCHITECTURES, SIZES, Gated, RmsNorm, batch_for

SIZE = SIZES["medium"]


class FusedNorm(RmsNorm):
    gain = 1.0

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return LigerRMSNormFunction.apply(x, self.weight * self.gain, 1e-6)


class FusedGated(Gated):
    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.down(LigerSiLUMulFunction.apply(self.gate(x), self.up(x)))


def train(run: gradaudit.Run, wrong_norm: str | None = None) -> None:
    model = ARCHITECTURES["Llama"](SIZE).to(run.device, torch.bfloat16)
    for name, module in () if run.is_reference else model.named_modules():
        module.__class__ = {RmsNorm: FusedNorm, Gated: FusedGated}.get(type(module), type(module))
        if name == wrong_norm:
            module.gain = 1.02
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-4)
    run.watch(model, optimizer)
    for _ in range(2):
        tokens, labels = (part.to(run.device) for part in batch_for("Llama", SIZE))
        with run.step():
            logits = model(tokens).float().flatten(0, 1)
            if run.is_reference:
                loss = F.cross_entropy(logits, labels.flatten())
            else:
                loss = LigerCrossEntropyFunction.apply(logits, labels.flatten(), None)[0]
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()


if __name__ == "__main__":
    for norm in (None, "blocks.2.norm2"):
        print(gradaudit.audit(partial(train, wrong_norm=norm), backend="eager"), flush=True)
