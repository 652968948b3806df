"""What a Launch is asked to do, before and after it has kernels."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from castiron.ir.builder import Builder, load
from castiron.ir.graph import Input, Map, Node, Origin
from castiron.ir.layout import axes, stride_order
from castiron.ir.program import Launch
from castiron.kernels.generic_job import Generic
from castiron.schedule.jobs import Job, Slot
from castiron.schedule.members import Member, Role


@dataclass(frozen=True)
class Request:
    """A job to run on some buffers."""

    job: Job
    buffers: tuple[int, ...]
    origins: Mapping[Node, Origin]  # of the job's nodes
    refusals: Mapping[int, str] = field(default_factory=dict)  # why it isn't fused with the maker of a buffer
    originals: Mapping[Node, Node] = field(default_factory=dict)  # the graph's node for each of the job's
    generic: Generic | None = None  # in a multi-tensor launch, the job that all the requests share, with its sizes


def launch_of(*requests: Request) -> Launch:
    """A launch with no kernel yet. One of several requests is a multi-tensor launch."""
    first, buffers = requests[0], tuple(buffer for request in requests for buffer in request.buffers)
    origins = dict.fromkeys(origin for request in requests for origin in request.origins.values())
    return Launch(first.job.device, (), buffers, (), tuple(origins), requests)


def copy_request(builder: Builder, source: Slot, to: Slot, device: str, buffers: tuple[int, int]) -> Request:
    """Equal copies from one `builder` are one job."""
    old = builder.add(Input(to.shape, to.dtype, device, 0, source.strides))
    new = builder.add(Map(to.shape, to.dtype, device, load(old, axes(to.shape))))
    member = Member(new, Role.MAP, stride_order(to.strides), width=new.numel)
    return Request(Job((member,), (1,), (source, to), False), buffers, {new: Origin("aten.copy_")})
