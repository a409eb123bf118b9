"""Finds the anchor of a tensor that a probe shows."""

from collections import Counter, defaultdict

import torch

from gradaudit._run.anchors import Anchors
from gradaudit._run.watching.sites import Kind

_Site = tuple[str, int]
_DIGEST = 61  # Numbers. It is prime, so that each sums all columns.


class Matching:
    """Of one step."""

    def __init__(self, anchors: Anchors) -> None:
        self.anchors = anchors
        self._seen: Counter[_Site] = Counter()
        self._used: dict[_Site, set[int]] = defaultdict(set)
        self._digests: dict[_Site, torch.Tensor] = {}

    def find(self, site: _Site, tensor: torch.Tensor) -> tuple[int, bool] | None:
        """Which of the site's anchors it is, and whether none has been matched with that before.

        A compiler reorders the calls of a module, and checkpointing repeats them, so activations
        and their gradients get the nearest.
        """
        anchors = self.anchors.get(site, [])
        turn = self._seen[site]
        self._seen[site] += 1
        used = self._used[site]
        if site[1] not in Kind.OF_ACTIVATIONS:
            options = [turn] if turn < len(anchors) else []
        else:
            options = list(range(len(anchors)))
        options = [option for option in options if anchors[option].shape == tensor.shape]
        if not options:
            return None
        if len(options) > 1:
            if site not in self._digests:
                self._digests[site] = torch.stack(list(map(_digest, anchors)))
            gaps = (self._digests[site] - _digest(tensor)).norm(dim=1).tolist()
            options.sort(key=lambda option: (gaps[option], option in used))
        is_new = options[0] not in used
        used.add(options[0])
        return options[0], is_new


def _digest(tensor: torch.Tensor) -> torch.Tensor:
    real = torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor
    flat = real.flatten().float().nan_to_num(0, 0, 0)
    padded = torch.nn.functional.pad(flat, (0, -len(flat) % _DIGEST))
    return padded.view(-1, _DIGEST).sum(0, dtype=torch.float64).cpu()
