"""This module runs parity-aware rounds on workers, after any ordinary rounds that come first."""

from dataclasses import replace
from typing import Any, cast

import numpy as np

from ray_bpe.bpe.coordinator_server import CoordinatorServer, ServedShards, Servers
from ray_bpe.bpe.core.coordinator import Round
from ray_bpe.bpe.core.history import Request
from ray_bpe.bpe.parity import ParityCoordinator
from ray_bpe.bpe.parity_window import Balance
from ray_bpe.bpe.rounds import Ledger, Rounds
from ray_bpe.jit import Int64s


class ParityServer(CoordinatorServer):
    """Each worker holds one shard of each text. Ordinary rounds sum those of the languages."""

    def __init__(self, balance: Balance) -> None:
        self._balance = balance

    def _coordinate(self, servers: Servers) -> ServedShards:
        texts = [ServedShards(servers, [text]) for text in range(self._balance.texts)]
        self._parity = ParityCoordinator(texts, self._balance)
        return ServedShards(servers, range(self._balance.languages))

    def round_in_turns(self, request: Request, log: Int64s) -> tuple[Round, Int64s]:
        return self._parity.round(request, log)


class ParityRounds(Rounds):
    def __init__(self, balance: Balance, *args: Any) -> None:
        """The other arguments are those of `Rounds`."""
        super().__init__(*args)
        self._balance = balance

    def merges_by_language(self, merges: int) -> list[int]:
        """Count the picks of each language among the first `merges` of all."""
        log = np.concatenate([Ledger().turns, *(known.turns for known in self._known.values())])
        picks = log[log >= 0][: max(merges - self._balance.after, 0)]
        return cast(list[int], np.bincount(picks, minlength=self._balance.languages).tolist())

    def _round(self, request: Request, turns: Int64s) -> tuple[Round, Int64s]:
        if (ordinary := self._balance.after - len(request.history.merges)) > 0:
            return super()._round(replace(request, wanted=min(request.wanted, ordinary)), turns)
        method: Any = ParityServer.round_in_turns
        return cast(tuple[Round, Int64s], self._supervisor.call(method, request, turns))
