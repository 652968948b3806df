"""The PyTorch bugs that this folder works around, and the releases that have each.

`castiron.selfcheck` has a reproducer for each, which fails without the workaround.
"""

from enum import Enum

import torch

Release = tuple[int, int]
OLDEST, NEWEST = (2, 11), (2, 16)  # of those tested


def release() -> Release:
    major, minor = map(int, torch.__version__.split(".")[:2])
    return major, minor


class Workaround(Enum):
    """Each value is the bug, then the last affected release (unless that is the newest), then the first."""

    # tracing_workarounds.py, dtype_errors.py and interpolate.py
    STRIDES_AFTER_A_WRITE = "a write in place changes a tensor's strides"
    ONE_HOT_STRIDES = "one_hot follows the layout of its input"
    ONE_HOT_RANGE = "one_hot gives zeros for a class that is out of range", (2, 11)
    BINCOUNT_DTYPE = "bincount has the dtype of its input", (2, 12)
    INDEX_FILL_GRADIENT = "the gradient of index_fill's value counts one index", (2, 12)
    VARYING_WINDOWS = "the strides of a 3-D convolution are left to vary"
    FOREACH_ORDER = "a foreach operator doesn't see its own earlier writes"
    IDLE_DROPOUT = "a dropout that is off returns a copy", (2, 13)
    HIDDEN_DTYPE_ERRORS = "an operator is taken apart, or loses its write, before its dtypes are checked"
    UNIQUE = "unique along a dimension has the wrong shape or layout"
    CLOSED_GAPS = "a written argument loses the gaps between its rows"
    LSTM_WORKSPACE = "an LSTM is traced to a kernel that can't be differentiated"
    LABEL_PADDING = "multilabel_margin_loss counts padding as labels", (2, 13)
    RESIZING = "interpolate differs from its kernels"
    # autograd.py, argument_views.py and output_aliases.py
    VERSION_COUNTERS = "a write to a result that the backward reads goes unnoticed"
    DETACHED_VIEWS = "a detached view that is returned is transposed twice"
    UNUSED_RANDOM = "a random operator whose result is unused doesn't move the generator"
    BACKWARD_AUTOCAST = "the backward is traced under the forward's autocast"
    VIEWS_OF_ARGUMENTS = "a returned view of an argument is made from the wrong strides"
    OUTPUT_ALIASES = "results that share memory lose their relation"
    # alias_checks.py
    OVERLAPPING_CONJUGATE = "a lazy conjugate that overlaps another argument"
    OVERLAPPING_NO_GRAD = "a write under `no_grad` to an argument that overlaps another"
    SLICES_OF_A_MATRIX = "a write to one of several slices of a matrix"
    VIEW_BESIDE_OVERLAP = "a returned view, where arguments overlap"
    VIEW_OF_WRITTEN = "a returned view of an argument that is written", (2, 13)
    REINTERPRETED_VIEW = "a returned view that changes the dtype or the sign"
    DETACHED_AND_WRITTEN = "the gradient of an argument that is detached, written and returned"
    VIEW_WITH_BACKWARD = "the gradient of a returned view that has a hook or a backward of its own"
    # dynamo.py, streams.py and threads.py
    UNGUARDED_OFFSET = "as_strided reads by the offset of the first call's argument"
    UNGUARDED_FORWARD_MODE = "a graph is reused under forward-mode AD"
    ONEDNN_LAYOUT = "a tensor in oneDNN's layout is traced as a strided one"
    QUANTIZED_AS_FLOAT = "a quantized tensor is traced as one of floats", None, (2, 12)
    STREAMS = "a graph's streams are only notes on its nodes"
    GLOBAL_TRACING_FLAG = "a compiled function fails while another thread traces", (2, 13)
    GLOBAL_MODULE_PATCHES = "FX records the modules that other threads call"
    # exported.py and size_one.py
    EXPORT_FORGETS_STATE = "torch.export drops changes to Python state"
    EXPORT_FORGETS_BUFFERS = "torch.export drops an assignment to a buffer of an inner module"
    EXPORT_FORGETS_DATA = "torch.export drops an assignment to .data"
    EXPORT_SKIPS_SIZE_ONE = "torch.export never traces a size of 1"
    SHARING_EXAMPLES = "torch.export takes examples that are one tensor to be so in every call"
    BUFFER_WITH_TWO_NAMES = "a write to a buffer with two names can't be made functional"
    LOADED_DERIVED_SIZES = "a loaded program with a size such as 2*n can't be made functional"
    LOADED_SIZES_START_AT_ONE = "the operators of a loaded program guard against a size of 1"

    def __init__(self, fault: str, last: Release | None = None, first: Release = OLDEST) -> None:
        self.fault, self.last, self.first = fault, last, first

    @property
    def is_on(self) -> bool:
        """One that the newest tested release needs stays on for later ones."""
        return self.first <= release() <= (self.last or release())
