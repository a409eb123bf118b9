"""A Llama on Liger's kernels against the stock one: python benchmarks/fused_kernels.py

It needs a GPU and `pip install liger-kernel`. The second audit has one norm's gain off by 2%. Then
`check: gradients` of a larger one is timed against a plain run.
"""

from contextlib import nullcontext
from functools import partial
from types import SimpleNamespace
from typing import Any

import torch
from liger_kernel.ops.cross_entropy import LigerCrossEntropyFunction
from liger_kernel.ops.rms_norm import LigerRMSNormFunction
from liger_kernel.ops.swiglu import LigerSiLUMulFunction
from torch.nn import functional as F

import gradaudit
from architectures import ARCHITECTURES, SIZES, Gated, RmsNorm, batch_for
from costs.timing import median_seconds


class FusedNorm(RmsNorm):
    gain = 1.0

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return LigerRMSNormFunction.apply(x, self.weight * self.gain, 1e-6)


class FusedGated(Gated):
    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.down(LigerSiLUMulFunction.apply(self.gate(x), self.up(x)))


def train(run: Any, size: str = "medium", steps: int = 2, wrong_norm: str | None = None) -> None:
    with run.device:
        model = ARCHITECTURES["Llama"](SIZES[size]).bfloat16()
    for name, module in () if run.is_reference else model.named_modules():
        module.__class__ = {RmsNorm: FusedNorm, Gated: FusedGated}.get(type(module), type(module))
        if name == wrong_norm:
            module.gain = 1.02
    # At a lower rate, bf16 would round the updates of the norms' weights away.
    optimizer = torch.optim.AdamW(model.parameters(), lr=5e-3)
    run.watch(model, optimizer)
    for _ in range(steps):
        tokens, labels = (part.to(run.device) for part in batch_for("Llama", SIZES[size]))
        with run.step():
            logits = model(tokens).float().flatten(0, 1)
            if run.is_reference:
                loss = F.cross_entropy(logits, labels.flatten())
            else:
                loss = LigerCrossEntropyFunction.apply(logits, labels.flatten(), None)[0]
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()


def time_gradients(steps: int) -> None:
    """The median leaves out the first time, when kernels are compiled."""
    loop = partial(train, size="large", steps=steps)
    plain = SimpleNamespace(
        device=torch.device("cuda"), is_reference=False, watch=lambda *_: None, step=nullcontext
    )

    def run_plainly() -> None:
        loop(plain)
        torch.cuda.synchronize()

    alone, checked = median_seconds(
        run_plainly, lambda: gradaudit.audit(loop, check="gradients").assert_ok(), rounds=7
    )
    print(f"{steps} steps: {alone:.2f} s, checked {checked:.2f} s, {checked / alone:.1f}x")


if __name__ == "__main__":
    for norm in (None, "blocks.2.norm2"):
        print(gradaudit.audit(partial(train, wrong_norm=norm), backend="eager"), flush=True)
    for count in (4, 16):
        time_gradients(count)
