"""Runs an export for a GPU on the mock driver, which hands its PTX to the emulator.

Takes the export's folder and a saved list of calls, and saves each call's outputs, or its error, in that list's place.
"""

import ctypes
import functools
import os
import sys
import traceback

import torch

import castiron

from . import Emulator
from .decode import Decoded

driver, emulator, decoded = ctypes.CDLL("libcuda.so.1"), Emulator(), functools.cache(Decoded)
allocations = (ctypes.c_uint64 * 2 * 4096).in_dll(driver, "mock_memory")


@ctypes.CFUNCTYPE(None, ctypes.c_char_p, ctypes.POINTER(ctypes.c_int64), ctypes.c_int64, ctypes.c_int, ctypes.c_int)
def emulate(ptx, parameters, blocks, threads, shared):
    try:
        kernel, regions = decoded(ptx.decode()), [(start, end, True) for start, end in allocations if start]
        emulator.launch(kernel, parameters[: len(kernel.parameters)], regions, blocks, threads, shared)
    except Exception:  # ctypes would print it and go on
        traceback.print_exc()
        os._exit(1)


def outcome(run, args):
    try:
        return run(*args)
    except (IndexError, ValueError) as error:
        return repr(error)


ctypes.c_void_p.in_dll(driver, "mock_emulate").value = ctypes.cast(emulate, ctypes.c_void_p).value
folder, calls = sys.argv[1:]
run = castiron.load(folder, cuda_graphs=True)
torch.save([outcome(run, args) for args in torch.load(calls)], calls)
