"""PTX -> the tables that the machine runs. Every operand becomes a register: numbers and labels too."""

import collections
import re

import numpy as np

from .opcodes import FLAGS, OPERATIONS, SPECIALS, opcode

_JUNK = 0xFFF7_FFF7_FFF7_FFF7  # NaN in every float type
_SHARED_START = 1024
_FUNCTION = re.compile(r"\.(entry|func)\s*(?:\(([^)]*)\))?\s*([\w$]+)\s*\(([^)]*)\)[^{;]*\{")
_STATEMENT = re.compile(r"\s*(?:([{}])|([\w$]+):(?!:)|([^;]*);)")
_INSTRUCTION = re.compile(r"(?:@(!?)(\S+)\s+)?(\S+)\s*(.*)", re.DOTALL)
_OPERAND = re.compile(r"\[[^\]]*\]|\{[^}]*\}|\([^)]*\)|[^,\s][^,]*")
_TABLE = re.compile(r"^\.(?:global|const) .* \.b8 (\S+)\[\d+\] = \{(.*)\};", re.MULTILINE)
_WITHOUT_RESULT = ("st", "stmatrix", "copy", "bra", "set_map", "copy_map", "read_box", "write_box", "init", "barrier")
_SPECIAL = {"_": "sink", "%tid.x": "tid", "%ctaid.x": "ctaid", "%nctaid.x": "nctaid", "%laneid": "laneid"}
_NUMBERS = {"%ctaid.y": 0, "%ctaid.z": 0, "%nctaid.y": 1, "%nctaid.z": 1, "global_smem": _SHARED_START}
_PARAMETER_BYTES = range(0, 16, 4)


def _parameters(text):
    return re.findall(r"([\w$]+)(?:\[\d+\])?\s*(?:,|$)", (text or "").strip())


class Decoded:
    """`parameters` is the memory for the kernel's own, and `texts` has the PTX of each instruction."""

    def __init__(self, ptx):
        self.tables = {name: np.array(data.split(","), np.uint8) for name, data in _TABLE.findall(ptx)}
        self.texts, self._code, self._operands = [], [], []
        self._initial = [1 if name == "true" else _JUNK for name in SPECIALS]
        self._scope = collections.ChainMap({name: SPECIALS[special] for name, special in _SPECIAL.items()})
        self._numbers, self._local_bytes, self._targets = {}, 0, []
        entry, *functions = sorted(_FUNCTION.finditer(ptx), key=lambda found: found[1] != "entry")
        self.name, self.threads = entry[3], int(re.search(r"\.reqntid (\d+)", entry[0])[1])
        self._signatures = {found[3]: _parameters(found[2]) + _parameters(found[4]) for found in functions}
        self.parameters = np.zeros(len(names := _parameters(entry[4])), np.int64)
        known = _NUMBERS | {name: table.ctypes.data for name, table in self.tables.items()}
        known |= {name: self.parameters[number:].ctypes.data for number, name in enumerate(names)}
        self._scope.update({name: self._number(value) for name, value in known.items()})
        for found in (entry, *functions):
            self._function(found[3], found is entry, ptx, found.end() - 1)
        self.code, self.operands = np.array(self._code, np.int64), np.array([*self._operands, 0], np.int32)
        self.initial = np.array(self._initial, np.uint64)

    def _new(self, value=_JUNK):
        self._initial.append(value % 2**64)
        return len(self._initial) - 1

    def _number(self, value):
        if value not in self._numbers:
            self._numbers[value] = self._new(value)
        return self._numbers[value]

    def _named(self, name, depth):
        scope = self._scope.maps[depth]
        if name not in scope:
            scope[name] = self._new()
        return scope[name]

    def _slot(self, function, number, offset):
        """Functions don't recurse, so each has one place for its parameters and its way back."""
        return self._named((function, number, offset), -1)

    def _register(self, text):
        text = text.strip()
        if text in self._scope:
            return self._scope[text]
        if re.match(r"0[fdFD][0-9A-Fa-f]{8}", text):
            return self._number(int(text[2:], 16))
        return self._number(int(text.rstrip("U"), 0)) if re.match(r"-?\d", text) else self._named(text, -2)

    def _parameter(self, name, offset):
        if name in (own := self._signatures.get(self._current, ())):
            return self._slot(self._current, own.index(name), offset)
        return self._named((name, offset), 0)

    def _function(self, name, is_entry, ptx, position):
        self._current = name
        self._initial[self._named(name, -1)] = len(self._code)
        while found := _STATEMENT.match(ptx, position):
            position, (brace, label, text) = found.end(), found.groups()
            if brace == "{":
                self._scope = self._scope.new_child()
            elif brace == "}":
                self._scope = self._scope.parents
                if len(self._scope.maps) == 1:
                    return
            elif label:  # only the labels of inline assembly repeat
                self._initial[self._named(label, -2 if label.startswith("$") else 0)] = len(self._code)
            elif text.startswith(".branchtargets"):
                self._targets = re.findall(r"\$\w+", text)
            elif text.startswith("brx"):
                self._switch(text)
            elif text.startswith("."):
                self._declare(text)
            elif text == "ret":
                self._emit(text, *(("exit", []) if is_entry else ("bra", [self._slot(name, "back", 0)])))
            elif text:
                self._instruction(text)

    def _declare(self, text):
        if text.startswith(".reg") and "<" not in text:
            self._scope.update({name.strip(): self._new() for name in text.split(None, 2)[2].split(",")})
        elif found := re.fullmatch(r"\.local .* (\w+)\[(\d+)\]", " ".join(text.split())):
            self._scope[found[1]] = self._number(self._local_bytes)
            self._local_bytes += -(-int(found[2]) // 16) * 16

    def _emit(self, text, name, operands, results=0, guard=SPECIALS["true"], flags=0, offsets=(), operation=None):
        code = opcode(name)
        head = [OPERATIONS[operation or code.operation], code.type, code.source, code.mode, code.rounding]
        tail = [results, len(operands), len(self._operands), *[*offsets, 0, 0][:2]]
        self._code.append([*head, code.flags | flags, guard, *tail])
        self._operands += operands
        self.texts.append(" ".join(text.split()))

    def _switch(self, text):
        index, chosen = self._register(text.split()[1].rstrip(",")), self._new()
        for number, target in enumerate(self._targets):
            self._emit(text, "setp.eq.u32", [chosen, index, self._number(number)], 1)
            self._emit(text, "bra", [self._register(target)], guard=chosen)

    def _call(self, text, operands):
        (function,) = (operand.strip() for operand in operands if not operand.startswith("("))
        returned, given = (_parameters(operands[n].strip("() \n\t")) for n in (0, -1))

        def copy(names, first, inwards):
            for number, name in enumerate(names, first):
                for offset in _PARAMETER_BYTES:
                    ends = [self._slot(function, number, offset), self._parameter(name, offset)]
                    self._emit(text, "mov", ends if inwards else ends[::-1], 1)

        copy(given, len(returned), inwards=True)
        self._emit(text, "mov", [self._slot(function, "back", 0), self._number(len(self._code) + 2)], 1)
        self._emit(text, "bra", [self._named(function, -1)])
        copy(returned, 0, inwards=False)

    def _instruction(self, text):
        negated, guard, name, rest = _INSTRUCTION.fullmatch(text).groups()
        texts = _OPERAND.findall(rest)
        if name.startswith("call"):
            self._call(text, texts)
            return
        is_parameter = ".param" in name and not re.search(r"\[\s*(%|castiron_)", rest)  # the kernel's are in memory
        operation = "mov" if is_parameter else opcode(name).operation
        texts = [] if operation in ("nothing", "join") else texts[:-1] if "L2::cache_hint" in name else texts
        if operation in ("barrier", "arrive") and len(texts) == 1 + (operation == "arrive"):
            texts.append("0")  # all the block's threads, or no bytes
        groups, offsets = [], []
        for operand in texts:
            names = re.split(r"[,|]", re.sub(r"[\[\]{}]", "", operand))
            if operand.startswith("["):
                base, _, offset = names[0].partition("+")
                offsets.append(int(offset or "0", 0))
                names[0] = base.strip()
            if is_parameter and operand.startswith("["):
                groups.append([self._parameter(names[0], offsets[0])])
            elif operation == "bra" and operand not in self._scope and not operand.startswith("$"):
                groups.append([self._named(operand.strip(), 0)])
            else:
                groups.append([self._register(each) for each in names])
        results = 0 if operation in _WITHOUT_RESULT or name.startswith("red.") or not groups else len(groups[0])
        flags = bool(negated) << FLAGS["negated"]
        if operation == "mov" and max(map(len, groups)) > 1:
            assert not is_parameter, f"the emulator lacks {name}"
            operation = "unpack" if results > 1 else "pack"
        elif operation in ("mma", "wgmma"):
            offsets = map(int, re.search(r"n(\d+)k(\d+)", name).groups())
            flags |= (len(groups[1]) == 1) << FLAGS["shared"]
        operands = [register for group in groups for register in group]
        guard = self._register(guard) if guard else SPECIALS["true"]
        self._emit(text, "mov" if is_parameter else name, operands, results, guard, flags, offsets, operation)
