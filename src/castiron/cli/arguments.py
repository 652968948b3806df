"""Every command's arguments and help. Each names its function, which is imported only when it runs."""

import argparse
from collections.abc import Sequence
from pathlib import Path
from typing import NoReturn

import castiron
from castiron.cache.store import parse_size
from castiron.options import MODES

_INPUTS = ".safetensors or .npz files whose keys name forward's arguments, or .npy files, in order or as NAME=FILE"


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: {message} (see {self.prog} --help)\n")  # one line, without the usage


def _bytes(text: str) -> int:
    try:
        return parse_size(text)
    except ValueError as error:
        raise argparse.ArgumentTypeError(error) from None


def _path(text: str) -> Path:
    if not text:  # as from a shell variable that isn't set; Path would take it for this folder
        raise argparse.ArgumentTypeError("the path is empty")
    return Path(text)


def _threads(text: str) -> int:
    if not text.isdecimal() or not 1 <= int(text) <= 1024:
        raise argparse.ArgumentTypeError(f"{text!r} is not a number from 1 to 1024")
    return int(text)


def _add_compiling(command: argparse.ArgumentParser) -> None:
    command.add_argument("program", type=_path, help="a .pt2 file from torch.export.save")
    command.add_argument("inputs", nargs="*", default=[], help=f"{_INPUTS}; default: the program's own example")
    command.add_argument("--device", choices=["cpu", "cuda"], help="default: where the program was traced")
    command.add_argument("--mode", choices=MODES, default="default", metavar="MODE", help=", ".join(MODES))
    command.add_argument("--freeze", action="store_true", help="castiron takes the weights as constants")


def _parser() -> argparse.ArgumentParser:
    main = _Parser(
        prog="castiron",
        description="An optimising compiler for PyTorch.",
        epilog="`castiron COMMAND --help` has examples. Exit status: 0 on success, 1 if a check fails, 2 on bad input.",
    )
    main.add_argument("--version", action="version", version=f"castiron {castiron.__version__}")
    commands = main.add_subparsers(required=True, metavar="COMMAND")

    def add(handler: str, summary: str, *examples: str) -> argparse.ArgumentParser:
        name = handler.partition(":")[2]
        command = commands.add_parser(
            name,
            help=summary,
            description=f"{summary[0].upper()}{summary[1:]}.",
            epilog="\n  ".join(["examples:", *(f"castiron {name} {example}".strip() for example in examples)]),
            formatter_class=argparse.RawDescriptionHelpFormatter,
        )
        command.add_argument("--json", action="store_true", help="print the result as one JSON object")
        command.set_defaults(handler=handler)
        return command

    demo = add("demo:demo", "compile a small transformer, check it against eager, and time it", "", "--device cpu")
    demo.add_argument("--device", choices=["cpu", "cuda"], help="default: the GPU if there is one")

    export = add(
        "exports:export",
        "compile a program into a C library that needs no PyTorch",
        "model.pt2 -o out/",
        "model.pt2 -o model.zip --target cuda --archs sm_89 sm_120",
        "prefill.pt2 decode.pt2 -o out/ --name llm --platform windows",
    )
    export.add_argument("programs", nargs="+", type=_path, help=".pt2 files from torch.export.save: one for each entry")
    export.add_argument("-o", "--output", required=True, type=_path, help="a folder, a .zip or a .pt2")
    export.add_argument("--target", default="cpu", choices=["cpu", "cuda"])
    export.add_argument("--archs", nargs="+", help="such as x86-64-v3 x86-64-v4, or sm_89 sm_120")
    export.add_argument("--platform", choices=["linux", "windows"])
    export.add_argument("--name", default="model", help="of the files, and the start of each C function's")
    export.add_argument("--embed-weights", action="store_true", help="put the weights inside the library")
    export.add_argument("--cublaslt", action="store_true", help="leave large plain matmuls to cuBLASLt")
    export.add_argument(
        "--trust-size-one", action="store_true", help="say that no line goes another way for a size of 1"
    )

    run = add(
        "exports:run",
        "run an export on the tensors in some files",
        "out/ x.npy",
        "out/ inputs.safetensors -o outputs.safetensors",
        "model.pt2 ids=ids.npy mask=mask.npy -o outputs.npz",
    )
    run.add_argument("model", type=_path, help="an exported folder or .zip, or a .pt2 from torch.export.save")
    run.add_argument("inputs", nargs="*", default=[], help=_INPUTS)
    run.add_argument("-o", "--output", type=_path, help="a .safetensors, .npz or .npy to write; default: print them")
    run.add_argument("--entry", help="default: the first")
    run.add_argument("--weights", type=_path, help="a safetensors file to swap in")
    run.add_argument("--threads", type=_threads, help="default: one for each core")

    explain = add("programs:explain", "say which kernels a program becomes", "model.pt2", "model.pt2 -o report.html")
    _add_compiling(explain)
    explain.add_argument("-o", "--output", type=_path, help="an HTML page to write")

    verify = add("programs:verify", "check each kernel against eager", "model.pt2", "model.pt2 inputs.npz --freeze")
    _add_compiling(verify)

    bench = add(
        "bench:bench",
        "time a program beside eager PyTorch",
        "model.pt2",
        "model.pt2 x.npy --with export inductor --threads 4",
    )
    _add_compiling(bench)
    bench.add_argument("--with", dest="others", nargs="+", default=[], choices=["export", "inductor"], help="time too")
    bench.add_argument("--threads", type=_threads, help="default: PyTorch's")

    cache = add("cache:cache", "show, prune or clear the cache of compiled code", "", "prune --size 500M", "clear")
    cache.add_argument("action", nargs="?", default="show", choices=["show", "prune", "clear"])
    cache.add_argument("--size", type=_bytes, help="what to prune down to, such as 500M; default: the cache's limit")

    add(
        "doctor:doctor", "check the compiler, CPU, GPU, driver, Triton and cache, and say how to fix them", "", "--json"
    )
    return main


def parse(words: Sequence[str] | None) -> argparse.Namespace:
    parser = _parser()
    arguments, rest = parser.parse_known_args(words)
    if rest and ("inputs" not in arguments or any(word.startswith("-") for word in rest)):
        parser.error(f"unrecognized arguments: {' '.join(rest)}")
    if rest:  # argparse takes no more of a list once an option has interrupted it
        arguments.inputs = [*arguments.inputs, *rest]
    return arguments
