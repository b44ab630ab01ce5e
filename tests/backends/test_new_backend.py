"""A third backend, defined here and nowhere else, gets compiling, caching, launching and checking from one line.

It has only the plain schedule, and has gcc compile the C that TVM writes for it.
"""

import json
import sys
from unittest import mock

import numpy as np
import pytest

import tvmpatch
from tvmpatch import compiler, jit, ops
from tvmpatch.backends import BACKENDS, CPU, Backend, Device
from tvmpatch.core.plan import Spec, plan
from tvmpatch.core.targets import Target
from tvmpatch.jit import records
from tvmpatch.lowering.entry import Signature
from tvmpatch.lowering.flatten import flatten, run
from tvmpatch.lowering.nests import found_in
from tvmpatch.lowering.tiles import replaced
from tvmpatch.runtime import toolchain
from tvmpatch.schedules.graph import arrange
from tvmpatch.schedules.strategy import Schedules, Strategy

# isort: split
import tvm
from tvm import tirx

TARGET = Target("portable-c", json.dumps({"kind": "c"}), vector_bytes=4, registers=8)


def in_order(space):
    arrange(space, lambda loops: None)


def in_blocks(space):
    size = space.choose("block", 4, [2, 8])
    arrange(space, lambda loops: space.sch.split([*loops.values()][-1], [None, size]))


# This module is the backend's `Codegen`.
SCHEDULES = Schedules({ops.Extract: [Strategy(in_blocks)]}, general=Strategy(in_order), plain=Strategy(in_order))


def without_scopes(body):
    """C has one kind of memory."""
    for old in [each.buffer for each in found_in(body, tirx.AllocBuffer)]:
        new = tirx.decl_buffer(old.shape, old.dtype, old.name)
        body = replaced(body, old, new, list, tirx.AllocBuffer(new))
    return body


def listing(kernel, target, scheduled):
    function = flatten(scheduled(), without_scopes).with_attrs(
        {"global_symbol": "body", "target": tvm.target.Target("c")}
    )
    function = run(function, tirx.transform.ConvertSSA(), tirx.transform.LowerIntrin())
    text = tvm.get_global_func("target.build.c")(
        tvm.IRModule({"body": function}), tvm.target.Target("c")
    ).inspect_source()
    return "".join(line for line in text.splitlines(True) if "tvm/" not in line).replace("TVM_DLL", "static")


def emit(kernel, target, scheduled, stem):
    signature = Signature.of(kernel)
    entry = f"EXPORTED {signature.entry(stem.name)} {{ body({signature.arguments}); return OK; }}"
    stem.with_suffix(".c").write_text(f'#include "support.h"\n{listing(kernel, target, scheduled)}\n{entry}')
    return [stem.with_suffix(".c")]


class PortableC(Backend):
    name, title, tvm_kind, target_prefixes = "c", "the host", "c", ("portable",)
    lookup_costs = CPU.lookup_costs
    codegen = sys.modules[__name__]

    def target(self, number=0):
        return TARGET

    def hardware(self):
        return "any processor"

    def toolchain(self, target):
        return toolchain.Toolchain(target.machine, tuple(toolchain.c_compiler(target.machine)), ())

    def compiler_version(self, target):
        return "gcc"


@pytest.fixture
def backend(fresh):
    with mock.patch.dict(BACKENDS, c=PortableC()):
        yield BACKENDS["c"]


@pytest.mark.parametrize(
    ("function", "shape", "options"),
    [("unfold", (2, 3, 9, 11), {"padding": 1}), ("fold", (2, 27, 63), {"output_size": (9, 11)})],
)
def test_its_kernels_give_the_cpus_results(function, shape, options, backend, fresh):
    x, options = np.random.default_rng(0).random(shape, np.float32), options | {"kernel_size": 3}
    planned = plan(function, {"input": Spec(shape, "float32")}, options)
    result = np.full(planned.shape, np.nan, np.float32)
    jit.prepared(planned.op, Device(backend, 0)).run(0, x.ctypes.data, result.ctypes.data)
    assert [target for _, target, _ in fresh] == [TARGET]
    np.testing.assert_allclose(result, getattr(tvmpatch, function)(x, **options), 1e-6)


def test_the_commands_and_the_records_know_it(backend, cli):
    assert compiler.parse_target("c") == TARGET
    printed = cli("info", "unfold", "kernel_size=3", "--shape", "1,2,9,9", "--target", "c", "--asm")
    assert "c/extract for portable-c" in printed and "block=4" in printed and "body(" in printed
    assert records.in_use(TARGET) == []
