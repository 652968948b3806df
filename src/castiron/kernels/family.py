"""Schedules as data: what every kernel family gives the tuner."""

from abc import ABC, abstractmethod
from collections import ChainMap
from collections.abc import Hashable, Iterable, Mapping
from dataclasses import dataclass, fields, is_dataclass, replace
from functools import cached_property
from itertools import combinations, product
from typing import Any, ClassVar, Generic, TypeVar, cast

from castiron.ir.program import Variant
from castiron.ir.target import Target
from castiron.kernels.routine import Routine
from castiron.kernels.variants import Shared
from castiron.options import Options
from castiron.schedule.jobs import Job, Slot
from castiron.schedule.members import Role

Config = TypeVar("Config", bound=Hashable)
Anchor = TypeVar("Anchor")


@dataclass(eq=False)
class Family(ABC, Generic[Config]):
    """The ways to compute one job. A configuration is a frozen dataclass of numbers and flags."""

    name: ClassVar[str]  # part of the format of pinned choices
    job: Job
    target: Target
    options: Options

    def __post_init__(self) -> None:
        """Works out what its configurations depend on."""

    @property
    def slots(self) -> tuple[Slot, ...]:
        """The buffers that its routine takes: the job's, perhaps several times over."""
        return self.job.slots

    @abstractmethod
    def configs(self) -> Iterable[Config]:
        """Each of them gives the right result at every size, and the default is among them."""

    @abstractmethod
    def cost(self, config: Config) -> float:
        """Modelled microseconds at the example's sizes."""

    @abstractmethod
    def launches(self, config: Config, shared: Shared) -> Iterable[Iterable[Variant]]:
        """With symbolic sizes, the configuration is that of the variant which the example runs."""

    def build(self, config: Config, name: str) -> Routine:
        shared = Shared(self.job, name, self.target.is_simt)
        launches = tuple(map(tuple, self.launches(config, shared)))
        return Routine(launches, tuple(shared.failures), tuple(shared.temporaries.values()))

    def default(self) -> Config:
        """The choice without autotuning. A family whose cost model only ranks roughly has a measured rule here."""
        return min(self.configs(), key=self.cost)


class TemplateFamily(Family[Config], Generic[Config, Anchor]):
    """For a job that is one Template with its epilogue."""

    @cached_property
    def node(self) -> Anchor:
        return cast(Anchor, next(member.node for member in self.job.members if member.role is Role.TEMPLATE))


def variations(default: Config, *axes: Iterable[Mapping[str, Any]]) -> Iterable[Config]:
    """The default, and what differs from it along one or two axes. An axis lists changes to some of the fields."""
    choices = [list(axis) for axis in axes]
    picks = (pick for count in range(3) for some in combinations(choices, count) for pick in product(*some))
    return dict.fromkeys(replace(cast(Any, default), **ChainMap(*map(dict, pick))) for pick in picks)


def label(config: Any) -> str:
    """A configuration's name in reports and in the choices file. It leaves out fields that have their defaults."""
    values = ((field, getattr(config, field.name)) for field in fields(config) if field.compare)
    return " ".join(f"{field.name}={_text(value)}" for field, value in values if value not in ((), field.default))


def _text(value: Any) -> str:
    if isinstance(value, tuple):
        return ",".join(map(_text, value))
    return f"({label(value)})" if is_dataclass(value) else str(int(value) if isinstance(value, bool) else value)
