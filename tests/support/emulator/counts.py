"""What a GPU would spend on a kernel: from the addresses of some emulated blocks, and from NVRTC's machine code."""

import functools
import importlib.metadata
import math
import re
from typing import NamedTuple

import numpy as np

from tvmpatch import compiler
from tvmpatch.backends.cuda import nvrtc
from tvmpatch.runtime.toolchain import execute

from . import TARGET, build, call

HOOKS = ["-fsanitize=thread", "--param=tsan-instrument-func-entry-exit=0"]  # see grid.cc
FIELDS = "block", "trip", "site", "thread", "address", "bytes", "stores", "shared"
ACCESS = np.dtype([(name, np.int64) for name in FIELDS])


def distinct(numbers):
    return np.unique(numbers, return_counts=True)[0]  # this way it sorts, which is many times as fast


class Trace(NamedTuple):
    name: str  # of the variant that ran
    blocks: int
    threads: int
    accesses: np.ndarray
    requests: np.ndarray  # for each access, the number of the warp's instruction that it is part of

    @property
    def bank_conflicts(self):
        """The most turns that a request needs of one bank. Wide ones are served 128 bytes at a time."""
        shared = self.accesses["shared"] == 1
        each = self.accesses[shared]
        phases = self.requests[shared] * 4 + each["thread"] % 32 // (128 // each["bytes"].clip(4))
        words = distinct(phases * 2**14 + each["address"] // 4)
        return int(np.unique(words // 2**14 * 32 + words % 32, return_counts=True)[1].max(initial=1))

    @property
    def sectors(self):
        """Those that requests move, over those that their bytes would fill: the worse of loads and stores."""
        ratios = []
        for stores in (0, 1):
            chosen = (self.accesses["shared"] == 0) & (self.accesses["stores"] == stores)
            each, requests = self.accesses[chosen], self.requests[chosen]
            offsets = each["address"] - each["address"].min() // 32 * 32
            _, first = np.unique(requests * 2**40 + offsets, return_index=True)
            needed = np.ceil(np.bincount(requests[first], each["bytes"][first]) / 32).sum()
            ratios.append(len(distinct(requests * 2**40 + offsets // 32)) / needed)
        return max(ratios)

    def moved(self, stores):
        """The sectors of global memory that the whole grid asks for. An atomic addition counts only as a store. A
        thread that reads an address twice in one iteration counts once, as NVRTC would keep the value."""
        is_global, is_store = self.accesses["shared"] == 0, self.accesses["stores"] == 1
        is_result = np.isin(self.accesses["address"], self.accesses["address"][is_global & is_store])
        chosen = is_global & (is_store if stores else ~is_result)
        each, requests = self.accesses[chosen], self.requests[chosen]
        _, first = np.unique(each[["block", "trip", "thread", "address"]], return_index=True)
        kept = slice(None) if stores else first
        sectors = distinct(requests[kept] * 2**40 + each["address"][kept] // 32 - each["address"].min() // 32)
        return len(sectors) * self.blocks / len(distinct(self.accesses["block"]))

    @property
    def trips(self):
        """The most times that a block's first thread comes to one access."""
        first = self.accesses[self.accesses["thread"] == 0]
        return int(np.unique(first[["block", "site"]], return_counts=True)[1].max())

    @property
    def elements(self):
        """The most that a thread stores."""
        each = self.accesses[(self.accesses["shared"] == 0) & (self.accesses["stores"] == 1)]
        return int(np.unique(each["block"] * 1024 + each["thread"], return_counts=True)[1].max())


def _smooth(op, positions):
    if op.name.startswith("deformable"):
        return op.example_input(positions, np.random.default_rng(0))
    pixels = np.stack(np.unravel_index(np.arange(op.points) % math.prod(op.size), op.size)) + 0.25
    return pixels[::-1] if hasattr(op, "levels") else pixels  # a block's x comes first


def trace(op, folder, decisions=None, **settings):
    """Of the last launch. Positions follow the queries, as a smooth flow's do; no other data bears on an address."""
    with_trips = functools.partial(re.sub, r"for \(\w+ (\w+) = .*\{", r"\g<0> Trip trip(\1);")
    library, file = build(op.exact, decisions or {}, folder, HOOKS, with_trips), folder / "trace.bin"
    sizes = [buffer.nbytes for buffer in (*op.inputs, *op.results)]
    if "i" in (last := op.inputs[-1]).axes:
        sizes[len(op.inputs) - 1] = folder / "positions.bin"
        np.broadcast_to(_smooth(op, last), last.shape).astype(last.dtype).tofile(folder / "positions.bin")
    launches = call("tracing", library, 0, sizes, op.scalars(op.exact), EMULATOR_TRACE=str(file), **settings)
    name, blocks, threads = launches.split()[-3:]
    accesses = np.fromfile(file, ACCESS)
    file.unlink()
    keys = np.stack([accesses["block"], accesses["trip"], accesses["site"], accesses["thread"] // 32])
    order, requests = np.lexsort(keys), np.empty(len(accesses), int)
    requests[order] = np.diff(keys[:, order], prepend=-1).any(0).cumsum()
    return Trace(name, int(blocks), int(threads), accesses, requests)


class Code(NamedTuple):
    lines: list[str]  # instructions and labels

    def count(self, pattern):
        return sum(bool(re.search(pattern, line)) for line in self.lines)

    @property
    def instructions(self):
        return len(self.lines) - self.count(r":$|^NOP")

    def executed(self, trips):
        """A bound for a thread whose loops, none within another, each go round so many times."""
        return self.instructions + (trips - 1) * sum(body.instructions for body in self.loops)

    @property
    def loops(self):
        """Their bodies, the shortest first."""
        labels = {line[:-1]: i for i, line in enumerate(self.lines) if line.endswith(":")}
        jumps = (
            (labels[match[1]], i) for i, line in enumerate(self.lines) if (match := re.search(r"BRA.*`\((.*)\)", line))
        )
        return sorted(
            (Code(self.lines[start:end]) for start, end in jumps if start + 1 < end), key=lambda body: len(body.lines)
        )

    @property
    def tensor_core_step(self):
        """The loop with the most tensor-core instructions, without a branch that shuffles and multiplies no matrices:
        a softmax takes that one only when its peak rises."""
        lines = min(self.loops, key=lambda body: -body.count("HMMA")).lines
        for start, line in enumerate(lines):
            target = re.search(r"BRA.*`\((.*)\)", line)
            if target and f"{target[1]}:" in lines[start:]:
                skipped = Code(lines[start + 1 : lines.index(f"{target[1]}:")])
                if skipped.count("SHFL") and not skipped.count("HMMA"):
                    return Code(lines[: start + 1] + lines[start + 1 + len(skipped.lines) :])
        return Code(lines)

    @property
    def shared_loads_per_product(self):
        """In the innermost loop that multiplies, or else in all."""
        body = next((body for body in self.loops if body.count(r"\bFFMA")), self)
        return body.count(r"\bLDS") / body.count(r"\bFFMA")

    @property
    def instructions_per_product(self):
        """In the innermost loop of those that multiply most."""
        body = max(self.loops, key=lambda body: body.count(r"\bFFMA"))
        return body.instructions / body.count(r"\bFFMA")

    @property
    def in_flight(self):
        """The most loads that are started before an instruction reads the result of one."""
        pending, most = set(), 0
        for line in self.lines:
            registers = re.findall(r"\bR\d+", line)
            if pending & set(registers if re.search(r"\bST[SG]", line) else registers[1:]):
                pending = set()
            if "LDG" in line:
                pending.add(registers[0])
            most = max(most, len(pending))
        return most


def machine_code(kernel, folder, decisions=None):
    """By variant."""
    return compiled(compiler.listing(kernel, TARGET, decisions or {}), folder)


def compiled(source, folder):
    cubin = folder / "kernel.cubin"
    cubin.write_bytes(nvrtc.find(TARGET).compile(source, TARGET))
    (tool,) = (file for file in importlib.metadata.files("nvidia-cuda-nvdisasm") if file.name == "nvdisasm")
    _, *parts = re.split(r"^\.text\.(\w+):$", execute(tool.locate(), "-c", cubin), flags=re.MULTILINE)
    lines = r"^(?:\s+/\*[0-9a-f]+\*/\s+)?((?<=\s)[@A-Z].*(?= ?;)|\.L_x_\d+:)"
    return {name: Code(re.findall(lines, text, re.MULTILINE)) for name, text in zip(parts[::2], parts[1::2])}
