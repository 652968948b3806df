"""Chooses the language in which a kernel is printed."""

from castiron.ir.kernel import Kernel
from castiron.ir.matmul import SpecialisedLoop
from castiron.ir.target import Target
from castiron.targets.cuda.gluon_printer import GluonPrinter
from castiron.targets.cuda.printer import Printer


def print_kernel(kernel: Kernel, target: Target, symbol: str) -> str:
    is_specialised = any(isinstance(statement, SpecialisedLoop) for statement in kernel.body)
    return (GluonPrinter if is_specialised else Printer)(kernel, target).module(symbol)
