"""The ranks that a launcher has started, as a team that rank 0 asks."""

import pickle
from typing import Any

from gradaudit._runners.ranks.exchange import Exchange
from gradaudit._runners.ranks.team import Work


class LaunchedTeam:
    def __init__(self, exchange: Exchange, work: Work) -> None:
        self._exchange = exchange
        self._work = work

    def ask(self, request: Any) -> list[Any]:
        self._exchange.gather(pickle.dumps((True, request)))
        return self._answer(request)

    def dismiss(self, result: Any) -> None:
        self._exchange.gather(pickle.dumps((False, result)))

    def serve(self) -> Any:
        """On the other ranks. Returns what they are dismissed with."""
        while True:
            is_request, message = pickle.loads(self._exchange.gather(b"")[0])
            if not is_request:
                return message
            self._answer(message)

    def _answer(self, request: Any) -> list[Any]:
        with self._exchange.running_loop():
            answer = pickle.dumps(self._work(request))
        return list(map(pickle.loads, self._exchange.gather(answer, is_for_all=False)))
