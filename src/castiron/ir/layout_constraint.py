"""A Map with a layout constraint."""

from dataclasses import dataclass

from castiron.ir.graph import Map


@dataclass(frozen=True, eq=False, repr=False)
class LayoutConstraint(Map):
    """A value that its readers want in memory, with its dimensions in `order`, outermost first. It is only a hint."""

    order: tuple[int, ...]

    @property
    def is_view(self) -> bool:
        return False
