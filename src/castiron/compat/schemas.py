"""Operators' signatures."""

from typing import Any


def argument_names(op: Any) -> list[str]:
    return [argument.name for argument in op._schema.arguments]
