"""What the tuner needs to know about one choice, be it made on the graph or for a kernel."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Generic, TypeVar

from castiron.ir.partial import Partial
from castiron.ir.program import Program
from castiron.ir.target import Target

Candidate = TypeVar("Candidate", bound=Hashable)

# Both bound the time that tuning takes, and neither has been measured.
TIMED = 7  # candidates for each site
HOPELESS = 2.0  # times the best modelled cost


@dataclass(frozen=True, eq=False)
class Site(Generic[Candidate]):
    """The Programs of all candidates take the same arguments and give the same results."""

    name: str  # the key in a choices file: the same in every process, and equal for sites that share a choice
    device: str
    target: Target
    costs: Mapping[Candidate, float]  # modelled microseconds, or infinity; in the order in which reports list them
    default: Candidate
    reason: str  # for reports: how the default was chosen
    shortlist: Callable[[], Sequence[Candidate]]  # those worth timing; the others are checked against the first
    program: Callable[[Candidate], Program]
    label: Callable[[Candidate], str] = str  # a candidate's name in reports and in a choices file
    # For integer arguments: a bound on their values, and whether they ascend. The others are timed with zeros.
    integers: Mapping[int, tuple[int, bool]] = field(default_factory=dict)
    # Arguments that get partial results, which candidates may share out differently among the parts.
    partials: Mapping[int, Partial] = field(default_factory=dict)
