"""Does for a script's models and optimizers what `run.watch` does for a loop's."""

from collections import Counter

from torch.nn import Module
from torch.optim import Optimizer

from gradaudit._run.open_run import OpenRun
from gradaudit._torch.updates import parameters_of


class Watched:
    def __init__(self, run: OpenRun) -> None:
        self._run = run
        self.models: list[Module] = []
        self._optimizers: list[Optimizer] = []
        self._names: Counter[str] = Counter()
        self._passing: dict[object, tuple[int, str, Module]] = {}  # By origin: step, name, model.

    def has(self, thing: Module | Optimizer) -> bool:
        return any(thing is known for known in (*self.models, *self._optimizers))

    def add_model(self, model: Module, origin: object) -> None:
        """A model that is made in each step, as a snapshot is, takes the place of the last."""
        step = self._run.steps.upcoming()
        first, name, older = self._passing.get(origin, (step, "", model))
        if first < step and self._held().isdisjoint(map(id, older.parameters())):
            self._run.watcher.forget(older)
            self.models.remove(older)
        else:
            name = self._name_for(model)
        if name and origin:
            self._passing[origin] = step, name, model
        self._run.watch([(name, model)])
        self.models.append(model)

    def add_optimizer(self, optimizer: Optimizer) -> None:
        is_alone = self._held().isdisjoint(map(id, parameters_of(optimizer)))
        name = "" if is_alone else f"optimizer{len(self._optimizers)}"
        self._optimizers.append(optimizer)
        self._run.watch([(name, optimizer)], with_unnamed=True)

    def updates_copies(self) -> bool:
        """Whether the optimizers hold none of the models' weights, as under ZeRO."""
        weights = {id(p) for model in self.models for p in model.parameters() if p.requires_grad}
        return bool(weights) and weights.isdisjoint(self._held())

    def _held(self) -> set[int]:
        return {id(p) for optimizer in self._optimizers for p in parameters_of(optimizer)}

    def _name_for(self, model: Module) -> str:
        if not self.models:
            return ""
        name = type(model).__name__
        self._names[name] += 1
        return name if self._names[name] == 1 else f"{name}#{self._names[name]}"
