"""Turns dropout off, and lists what it left out."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch.nn import functional

from gradaudit._run.open_run import OpenRun
from gradaudit._torch.patching import patched


@contextmanager
def without_dropout(run: OpenRun) -> Iterator[None]:
    rates: list[float] = []
    dropout, attention = functional.dropout, functional.scaled_dot_product_attention

    def no_dropout(
        input: torch.Tensor,  # noqa: A002  # Its name in torch.
        p: float = 0.5,
        training: bool = True,
        inplace: bool = False,
    ) -> torch.Tensor:
        if training and p > 0:
            rates.append(p)
        return dropout(input, 0.0, training, inplace)

    def plain_attention(*args: Any, **kwargs: Any) -> torch.Tensor:
        rate = args[4] if len(args) > 4 else kwargs.pop("dropout_p", 0.0)
        if rate > 0:
            rates.append(rate)
        if len(args) > 4:
            args = (*args[:4], 0.0, *args[5:])
        return attention(*args, **kwargs)

    with (
        patched(functional, "dropout", no_dropout),
        patched(functional, "scaled_dot_product_attention", plain_attention),
    ):
        try:
            yield
        finally:
            run.facts.dropouts_left_out = rates
