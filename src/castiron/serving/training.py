"""Which buffers of a forward or a backward may lie in the arena."""

from dataclasses import dataclass

from castiron.ir.builder import symbols_in
from castiron.ir.operators import Host
from castiron.ir.program import Invoke, Program, View


@dataclass(frozen=True)
class Training:
    """A program's part in a training step."""

    is_backward: bool
    outputs: int = 0  # how many of a forward's returns its caller sees. The others are only saved for the backward

    def placeable(self, program: Program) -> set[int]:
        """Those whose sizes follow from the arguments, and which neither the forward's caller nor an operator keeps."""
        known = {binding.symbol for binding in program.bindings}
        kept = {view.buffer for view in program.returns[: self.outputs] if isinstance(view, View)}
        for step in program.steps:
            if isinstance(step, Invoke) and _may_keep_operands(step):
                kept.update(view.buffer for view in step.operands)
        return {
            number
            for number, buffer in enumerate(program.buffers)
            if number not in kept and known.issuperset(symbols_in((buffer.shape, buffer.strides)))
        }


def training_roles(outputs: int) -> dict[str, Training]:
    return {"forward": Training(False, outputs), "backward": Training(True)}


def _may_keep_operands(step: Invoke) -> bool:
    if isinstance(step.operator, Host):
        return step.operator.kind not in ("library", "fallback")
    return step.operator.kind != "checks"  # a branch or a loop may call anything
