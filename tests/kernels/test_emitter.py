"""The masks of the emitter's reads."""

from types import SimpleNamespace

import pytest

from castiron.ir.dtype import DType
from castiron.ir.index import Var
from castiron.ir.kernel import Argument, Read
from castiron.ir.scalar import Const
from castiron.kernels.emitter import Emitter, Point


@pytest.mark.parametrize("in_range", [False, True])
@pytest.mark.parametrize("guard", ["bound", "flag", "constant flag", "none"])
def test_a_read_that_only_its_guard_keeps_in_range_stops_where_the_tile_does(guard, in_range):
    emitter, column = Emitter(SimpleNamespace(job=None)), Var("column", 5)
    writer = emitter.writer
    lane = writer.lane("lane", 8)
    guards = {
        "bound": {"bounds": (column - 3,)},
        "flag": {"flag": writer.test(writer.mask([lane - 3]))},
        "constant flag": {"flag": Const(True, DType.BOOL)},
        "none": {},
    }
    emitter.read(Argument(0, DType.F32), 0, Point({column: lane}, {column: (4 - lane,)}, **guards[guard]), in_range)
    (read,) = (statement for statement in writer.statements if isinstance(statement, Read))
    assert (4 - lane in read.mask.bounds) == (guard in ("bound", "flag") and not in_range)
