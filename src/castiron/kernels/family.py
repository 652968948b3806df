"""Schedules as data: what every kernel family gives the tuner."""

from abc import ABC, abstractmethod
from collections.abc import Hashable, Iterable
from dataclasses import fields
from typing import Any, ClassVar, Generic, TypeVar

from castiron.ir.target import Target
from castiron.kernels.routine import Routine
from castiron.options import Options
from castiron.schedule.jobs import Job

Config = TypeVar("Config", bound=Hashable)


class Family(ABC, Generic[Config]):
    """The ways to compute one job. A configuration is a frozen dataclass of numbers and flags."""

    name: ClassVar[str]  # part of the format of pinned choices

    def __init__(self, job: Job, target: Target, options: Options) -> None:
        self.job, self.target, self.options = job, target, options

    @abstractmethod
    def configs(self) -> Iterable[Config]:
        """Each of them gives the right result at every size, and the default is among them."""

    @abstractmethod
    def cost(self, config: Config) -> float:
        """Modelled microseconds at the example's sizes."""

    @abstractmethod
    def build(self, config: Config, name: str) -> Routine:
        """With symbolic sizes, the configuration is that of the variant which the example runs."""

    def default(self) -> Config:
        """The choice without autotuning. A family whose cost model only ranks roughly has a measured rule here."""
        return min(self.configs(), key=self.cost)


def label(config: Any) -> str:
    """A configuration's name in reports and in the choices file."""
    values = ((field.name, getattr(config, field.name)) for field in fields(config) if field.compare)
    return " ".join(f"{name}={int(value) if isinstance(value, bool) else value}" for name, value in values)
