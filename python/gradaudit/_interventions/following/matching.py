"""Finds the anchor of a tensor that a probe shows."""

from collections import Counter, defaultdict

import torch

from gradaudit._interventions.following.measuring import as_real
from gradaudit._run.anchors import Anchors
from gradaudit._run.watching.sites import Kind

Site = tuple[str, int]
_DIGEST = 61  # Numbers. It is prime, so that each sums all columns.


class Matching:
    """Of one step."""

    def __init__(self, anchors: Anchors, uneven: set[Site]) -> None:
        """`uneven` are the sites that the candidate saw more or less often than this run will."""
        self.anchors = anchors
        self.uneven = uneven
        self._seen: Counter[Site] = Counter()
        self._used: dict[Site, set[int]] = defaultdict(set)
        self._digests: dict[Site, torch.Tensor] = {}

    def find(self, site: Site, tensor: torch.Tensor) -> int | None:
        """Which of the site's anchors it is.

        A compiler reorders the calls of a module, and checkpointing repeats them, so activations
        and their gradients get the nearest.
        """
        anchors = self.anchors.get(site, [])
        turn = self._seen[site]
        self._seen[site] += 1
        if site[1] in Kind.OF_ACTIVATIONS:
            options = list(range(len(anchors)))
        else:
            options = [turn] if turn < len(anchors) and site not in self.uneven else []
        options = [option for option in options if anchors[option].shape == tensor.shape]
        if len(options) > 1:
            if site not in self._digests:
                self._digests[site] = torch.stack(list(map(_digest, anchors)))
            gaps = (self._digests[site] - _digest(tensor)).norm(dim=1).tolist()
            options.sort(key=lambda option: (gaps[option], option in self._used[site]))
        return options[0] if options else None

    def claim(self, site: Site, occurrence: int) -> bool:
        """Returns whether nothing has been matched with that anchor before."""
        is_new = occurrence not in self._used[site]
        self._used[site].add(occurrence)
        return is_new


def _digest(tensor: torch.Tensor) -> torch.Tensor:
    flat = as_real(tensor).flatten().float().nan_to_num(0, 0, 0)
    padded = torch.nn.functional.pad(flat, (0, -len(flat) % _DIGEST))
    return padded.view(-1, _DIGEST).sum(0, dtype=torch.float64).cpu()
