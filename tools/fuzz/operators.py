"""What a generated program is made of. A line that PyTorch refuses is simply dropped, so these needn't always fit.

x is a recent value, and f is it as a float. y and z broadcast with it, s has its shape and dtype, and w is any value.
d and e are different dimensions, n is the size of d, and ds is a few dimensions. k is a small count, j a small integer,
c a constant, t a dtype, and q a truth value. m is a mask. i indexes d and has x's shape, r indexes d and has one
dimension, and p is a permutation of d. M can multiply x from the right, and V fits its last dimension.
"""


def _each(pattern, names):
    return [pattern.replace("@", name) for name in names.split()]


VIEWS = [
    *["{x}.transpose({d}, {e})", "{x}.movedim({d}, {e})", "{x}.permute({order})", "{x}.unsqueeze({d})"],
    *["{x}.squeeze()", "{x}[{at}{j}]", "{x}[{at}{j}:]", "{x}[{at}:{j}]", "{x}[{at}{j}::{k}]", "{x}[{at}::2]"],
    *["{x}[{at}{n} // 2:]", "{x}[{at}:{n} // 2]", "{x}[{at}1:-1]", "{x}.flatten()", "{x}.flatten({d})"],
    *["{x}.reshape(-1, {n})", "{x}.reshape({n}, -1)", "{x}.reshape({k}, -1)", "{x}.unflatten({d}, (-1, {k}))"],
    *["{x}.reshape({x}.shape[::-1])", "{x}.expand({k}, *{x}.shape)", "{x}[..., None].expand(*{x}.shape, {k})"],
    *["{x}.expand_as({y})", "{x}.diagonal({j}, {d}, {e})", "{x}.unfold({d}, {k}, 2)", "{x}.chunk({k}, {d})[-1]"],
    *["{x}.detach()", "{x}.contiguous()", "{x}.clone()", "{x}.clone().as_strided(({k}, 2), (1, {k}), 1)"],
]
MOVES = [
    *["{x}.flip({ds})", "{x}.roll({j}, {d})", "{x}.roll({j})", "{x}.tile(({k}, 2))", "{x}.repeat_interleave({k}, {d})"],
    *[
        "torch.cat([{x}, {s}], {d})",
        "torch.cat([{x}[{at}{j}:], {s}, {x}[{at}:1]], {d})",
        "torch.stack([{x}, {s}], {d})",
    ],
    *["torch.cat([{x}.flatten(), {w}.flatten()])", "F.pad({x}, ({j}, {k}), value=1)", "F.pad({x}, ({k}, 0, {j}, 1))"],
    *_each("F.pad({f}[None], ({k}, 1), mode='@')", "reflect replicate circular"),
    *["{x}.tril({j})", "{x}.triu({j})", "{x}.diag_embed()", "{x}.select_scatter({s}[{at}0], {d}, {j})"],
    *["{x}.slice_scatter({s}[{at}1::2], {d}, 1, None, 2)", "torch.full_like({x}, {k})", "torch.zeros_like({x})"],
    *["torch.arange({n}, device=device)", "{x} + torch.arange({x}.shape[-1], device=device)", "{x} * {n}"],
    "torch.tensor([1, -2, 0.5], device=device)",
]
POINTWISE = [
    *_each("{x} @ {y}", "+ + + - - * * * / < >= == != & | ^"),
    *_each("{x} @ {c}", "+ - * / > <= =="),
    *_each("{x} @ {k}", "// % << >> &"),
    *_each("{x} @ ({y} | 1)", "// %"),
    *_each("torch.@({x}, {y})", "maximum minimum fmax logical_and logical_xor"),
    *_each("{x}.@()", "abs neg sign relu floor ceil round trunc square isnan isinf logical_not bitwise_not"),
    *_each("{f}.@()", "exp tanh sigmoid sin cos erf reciprocal atan expm1 frac nan_to_num"),
    *_each("{f}.abs().@()", "sqrt rsqrt log log1p"),
    *_each("F.@({f})", "gelu silu softplus leaky_relu hardtanh elu"),
    *[
        "{c} - {x}",
        "{x}.clamp({j}, 3)",
        "{x}.clamp(min={y})",
        "{x} ** {k}",
        "{x}.addcmul({y}, {z})",
        "{x}.add({y}, alpha={j})",
    ],
    *["torch.where({m}, {x}, {y})", "torch.where({m}, {x}, {c})", "{x}.masked_fill({m}, {j})", "{x}.fmod({k})"],
    "{x}.div(3 * {j}, rounding_mode='trunc')",  # eager dies of SIGFPE if it divides the lowest integer by -1
]
CASTS = [
    *["{x}.to({t})"] * 4,
    *["{x}.bool()", "{f}.nan_to_num().clamp(-99, 99).long()", "{f}.nan_to_num().clamp(-99, 99).to(torch.int8)"],
    *["({m} * {k}).view(torch.int32)", "({m} * {c}).float().view(torch.int32)"],
]
REDUCTIONS = [
    *_each("{x}.@({ds}, keepdim={q})", "sum sum sum amax amin any all"),
    *_each("{f}.@({ds}, keepdim={q})", "mean var std logsumexp nansum"),
    *_each("{x}.@({d}, keepdim={q})", "argmax argmin"),
    *_each("{x}.@()", "sum sum max min argmax any count_nonzero"),
    *["{x}.max({d})[0]", "{x}.min({d})[1]", "{x}.sign().prod({d})", "{f}.norm(dim={d})", "{f}.mean()"],
    *["{x} - {x}.amax({d}, keepdim=True)", "{x} * {x}.sum({ds}, keepdim=True)", "{x} + {x}.sum({d})"],
    *["{f}.softmax({d})", "{f}.log_softmax({d})", "F.layer_norm({f}, {x}.shape[-1:])"],
    *["F.layer_norm({x}, {x}.shape[-1:], {V}, {V})", "F.rms_norm({f}, {x}.shape[-1:], eps=0.01)"],
]
SCANS = [
    *["{x}.cumsum({d})", "{x}.cumsum({d})", "{x}.sign().cumprod({d})", "{x}.cummax({d})[0]", "{x}.cummin({d})[1]"],
    *["{f}.logcumsumexp({d})", "{x}.diff(dim={d})", "{x}.topk({k}, {d}, largest={q})[0].detach()"],
    *_each("{x}.sort(dim={d}, descending={q}, stable=True)[@]", "0 1"),
]
INDEXING = [
    *["{x}[{at}{r}]", "{x}[{at}{r} - {n}]", "{x}[{at}{r}[:, None] * ({r} > 0)]", "{x}.index_select({d}, {r})"],
    *["{x}.gather({d}, {i})", "{x}.scatter_add({d}, {i}, {s})", "{x}.scatter({d}, {i}, {k})"],
    *_each("{x}.scatter_reduce({d}, {i}, {s}, '@', include_self={q})", "amax amin sum"),
    *["{x}.index_copy({d}, {p}, {s})", "{x}.index_fill({d}, {r}, {j})", "{x}.index_add({d}, {p} // 2, {s})"],
    *["F.embedding({r}, {x}.movedim({d}, 0))", "{x}.movedim({d}, 0).index_put(({r},), {x}.new_ones(()), True)"],
    *["{x}[{m}]", "{m}.nonzero()", "F.one_hot({r} % 3, 3)"],
]
MATMULS = [
    *["{x} @ {M}", "{x} @ {M}", "{x} @ {s}.mT", "{x}.mT @ {s}", "{x} @ {V}", "F.linear({x}, {M}.t())"],
    *[
        "F.max_pool2d({f}, {k}, 2, ceil_mode={q})",
        "F.avg_pool2d({f}, 3, {k}, 1, {q})",
        "F.adaptive_avg_pool2d({f}, {k})",
    ],
    *["F.conv1d({x}, {M}[:{k}].t().expand({x}.shape[-2], -1, -1).transpose(0, 1), padding=1)"],
    "F.interpolate({f}, scale_factor=2.0)",
]
WRITES = [
    *_each("{x}.@_({y})", "add add sub mul copy copy"),
    *_each("{x}.@_()", "relu neg zero"),
    *["{x}.add_({j})", "{x}.mul_(2)", "{x}.clamp_(-1, {k})", "{x}.masked_fill_({m}, {j})", "{x}.copy_({s})"],
    *[
        "{x}[{at}{j}] = {k}",
        "{x}[{at}{j}:] = {k}",
        "{x}[{at}1:] = {s}[{at}:-1].clone()",
        "{x}[{at}::2] += {s}[{at}::2]",
    ],
    *["{x}[{at}0] = {s}[{at}-1]", "{x}[{at}:-1] = {x}[{at}1:] * 2", "{x}[{at}{r}] = {j}", "{x}[{at}{p}] = {s} + 1"],
    *["{x}[{m}] = {k}", "{x}.scatter_add_({d}, {i}, {s})", "{x}.copy_({x}.flip({d}))", "{x}.diagonal().fill_({k})"],
    *["{x}.copy_({x}.mT.clone())", "{x}.cumsum_({d})", "{x}.sub_({x}.amax({d}, keepdim=True))"],
]

FAMILIES = [VIEWS, MOVES, POINTWISE, CASTS, REDUCTIONS, SCANS, INDEXING, MATMULS, WRITES]
WEIGHTS = [6, 3, 7, 1, 4, 1, 2, 1, 4]
