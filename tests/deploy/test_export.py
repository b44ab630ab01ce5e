import ctypes
import json
import os
import platform
import re
import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from PIL import Image
from skimage import data

import tvmpatch
from tests.support import oracle
from tvmpatch.runtime.toolchain import execute

SHIFTS = [[-1, 2, 1], [0, 2, 1]]
ENTRIES = [
    {
        "name": "cut up",
        "op": "unfold",
        "shape": [None, 3, None, None],
        "kernel_size": 3,
        "stride": 2,
        "padding": "same",
    },
    {"name": "back", "op": "fold", "shape": [2, 3, None, None], "kernel_size": 3, "reduce": "mean"},
    {"name": "rows", "op": "im2sequence", "shape": [None, 3, 8, 9], "kernels": 2, "dtype": "uint8"},
    {"name": "flow", "op": "correlation_grad", "shape": [2, 3, 8, None], "padding": 1},
    {"name": "mix", "op": "aggregate", "shape": [2, 3, 8, 9], "shifts": SHIFTS, "groups": 3, "dtype": "float16"},
]
SMALL = [{"name": "k", "op": "unfold", "shape": [1, 1, 4, 4], "kernel_size": 2}]
X = np.random.default_rng(0).integers(0, 9, (2, 3, 8, 9)).astype(np.float32)
on_x86 = pytest.mark.skipif(platform.machine() != "x86_64", reason="this machine is not x86-64")


@pytest.fixture(scope="module")
def bundle(tmp_path_factory):
    folder = tmp_path_factory.mktemp("export")
    return tvmpatch.export(ENTRIES, folder / "demo").rename(folder / "moved here")


def test_each_kernel_matches_its_function(bundle):
    kernels = tvmpatch.load(bundle)
    for x in (X, X[:1, :, :1, ::-2], X[:0], torch.from_numpy(X)):
        result = kernels["cut up"](x)
        assert type(result) is type(x)
        np.testing.assert_array_equal(result, tvmpatch.unfold(x, 3, padding="same", stride=2))
    np.testing.assert_array_equal(kernels["back"](tvmpatch.unfold(X, 3), size=(8, 9)), X)
    np.testing.assert_array_equal(kernels["rows"](X.astype("u1")), tvmpatch.im2sequence(X, 2)[0])
    d_out = tvmpatch.correlation(X, X, padding=1)
    for i, expected in enumerate(tvmpatch.correlation_grad(d_out, X, X + 1, padding=1)):
        np.testing.assert_allclose(kernels[f"flow_{i}"](d_out, X, X + 1), expected, 1e-6)
    weights, shifts = np.resize(X, (2, 3, 3, 2, 8, 9)).astype("f2"), [range(*each) for each in SHIFTS]
    np.testing.assert_array_equal(kernels["mix"](weights, X.astype("f2")), oracle.aggregate(weights, X, shifts))
    with ThreadPoolExecutor(8) as pool:
        images = [np.resize(X, (4, 3, 60, 60 + i)) for i in range(32)]
        for image, result in zip(images, pool.map(kernels["cut up"], images)):
            np.testing.assert_array_equal(result.ravel(), oracle.extract(image, 3, 2, "same").ravel())


def test_bad_calls_from_python(bundle):
    kernels, columns = tvmpatch.load(bundle), tvmpatch.unfold(X, 3)
    for call, message in (
        (lambda: kernels["cut up"](X[:, :2]), "must have the shape"),
        (lambda: kernels["cut up"](X[0]), "must have the shape"),
        (lambda: kernels["cut up"](X.astype("f8")), "must have the type float32"),
        (lambda: kernels["cut up"](X, X), "the inputs are input"),
        (lambda: kernels["cut up"](torch.ones(1, 3, 4, 4, device="meta")), "meta"),
        (lambda: kernels["back"](columns), "size must give"),
        (lambda: kernels["back"](columns, size=(2, 9)), "no window fits"),
        (lambda: kernels["back"](columns, size=(8.9, 9)), "size must hold integers"),
        (lambda: kernels["back"](columns, size=(np.array(8.9), 9)), "size must hold integers"),
        (lambda: kernels["back"](columns, size=(2**64 + 8, 9)), "size must be at most"),
        (lambda: kernels["back"](columns, size=(8 - 2**64, 9)), "size must be at least"),
        (lambda: kernels["back"](columns, size=(9, 9)), "must have the shape"),
    ):
        with pytest.raises((ValueError, TypeError), match=message):
            call()


def test_autograd_is_never_misled(bundle):
    kernel, x = tvmpatch.load(bundle)["cut up"], torch.from_numpy(X)
    leaf, buffer = x.clone().requires_grad_(), kernel(x)
    for call in (
        lambda: kernel(leaf),
        lambda: kernel(x, out=buffer.clone().requires_grad_()),
        lambda: torch.func.jvp(kernel, (x,), (x,)),
        lambda: torch.jit.trace(lambda x: kernel(x), x),
    ):
        with pytest.raises(ValueError, match="no derivative"):
            call()
    with torch.no_grad():
        assert torch.equal(kernel(leaf), buffer)
    total = (torch.ones_like(buffer, requires_grad=True) * buffer).sum()
    kernel(x + 1, out=buffer)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        total.backward()


def test_bad_calls_from_c_write_nothing(bundle):
    library = ctypes.CDLL(str(bundle / "libtvmpatch_demo.so"))
    library.tvmpatch_demo_last_error.restype = ctypes.c_char_p
    columns, out = tvmpatch.unfold(X, 3), np.full_like(X, 7)
    source, sink = columns.ctypes.data, out.ctypes.data
    for arguments, message in (
        ((0, sink, 8, 9), b"null"),
        ((source, 0, 8, 9), b"null"),
        ((source + 1, sink, 8, 9), b"aligned"),
        ((sink, sink, 8, 9), b"overlaps"),
        ((source, sink, 2, 9), b"window"),
        ((source, sink, -8, 9), b"dynamic size"),
        ((source, sink, 2**40, 2**40), b"too large"),
    ):
        assert library.tvmpatch_demo_back(*map(ctypes.c_int64, arguments)) == 1
        assert message in library.tvmpatch_demo_last_error() and np.all(out == 7)
    assert [library.tvmpatch_demo_set_threads(count) for count in (-1, 0)] == [1, 0]


def test_tvm_ffi_opens_it(bundle):
    import tvm_ffi

    module, expected = (
        tvm_ffi.load_module(bundle / "libtvmpatch_demo.so"),
        tvmpatch.unfold(X, 3, padding="same", stride=2),
    )
    module.cut_up(X, out := np.empty_like(expected))
    np.testing.assert_array_equal(out, expected)
    for arguments in ((X,), (X, 1), (X, out[:1]), (X.astype("f8"), out), (np.asfortranarray(X), out)):
        with pytest.raises(ValueError, match="cut_up"):
            module.cut_up(*arguments)


def test_it_loads_with_only_numpy(bundle, python):
    script = """
        import sys
        sys.modules.update(dict.fromkeys("tvm tvm_ffi torch typer rich platformdirs filelock ml_dtypes".split()))
        import numpy as np, tvmpatch
        print(tvmpatch.load(sys.argv[1])["cut up"](np.ones((1, 3, 4, 4), "f")).sum())
    """
    assert python(script, bundle, PATH="") == "75.0"


def test_it_stands_alone(bundle, root):
    for file in bundle.iterdir():
        assert not any(
            str(path).encode() in file.read_bytes() for path in (root, bundle.parent, "/tmp/", "site-packages")
        )
    needed = [
        line.split("[")[1]
        for line in execute("readelf", "-d", bundle / "libtvmpatch_demo.so").splitlines()
        if "NEEDED" in line
    ]
    assert needed and all(
        name.startswith(("libc.", "libm.", "libgomp.", "libdl.", "libpthread.", "ld-")) for name in needed
    )


@pytest.mark.parametrize(
    ("file", "edit", "message"),
    [
        ("libtvmpatch_demo.so", lambda content: content[:9000], "damaged.*checksum"),
        ("manifest.json", lambda content: content[:99], "damaged"),
        ("manifest.json", lambda content: content.replace(b"float32", b"float16"), "damaged.*checksum"),
        ("manifest.json", lambda content: content.replace(b'"kernels"', b'"x"'), "damaged"),
        ("manifest.json", lambda content: content.replace(b'"format": 1', b'"format": 2'), "format 2.*newer"),
    ],
)
def test_a_damaged_or_newer_bundle(bundle, tmp_path, file, edit, message):
    copy = shutil.copytree(bundle, tmp_path / "copy")
    (copy / file).write_bytes(edit((copy / file).read_bytes()))
    with pytest.raises(ValueError, match=message):
        tvmpatch.load(copy)


def test_names_stay_text(tmp_path):
    hostile = '../a"; */ system("x");\n#include <%s> é'
    folder = tvmpatch.export([SMALL[0] | {"name": hostile}], tmp_path / "out", "cpu", name="../${x}")
    assert "int tvmpatch_x_a_system_x_include_s(" in (folder / "tvmpatch_x.h").read_text()
    assert tvmpatch.load(folder)[hostile](np.ones((1, 1, 4, 4), "f")).sum() == 36
    assert os.listdir(tmp_path) == ["out"]
    for names in (["a-b", "a b"], ["a", "a_shape"], ["last error"], ["?"]):
        with pytest.raises(ValueError, match=r"collide|ASCII"):
            tvmpatch.export([SMALL[0] | {"name": name} for name in names], tmp_path / "refused")


def test_exporting_again(tmp_path, monkeypatch):
    def contents():
        return {file.name: file.read_bytes() for file in folder.iterdir()}

    folder, other = tvmpatch.export(SMALL, tmp_path / "out", "cpu"), [SMALL[0] | {"kernel_size": 3}]
    (folder / "notes.txt").write_text("mine")
    before, old, replace = contents(), tvmpatch.load(folder), os.replace

    def interrupted(source, destination):
        if destination.name == "manifest.json":
            raise KeyboardInterrupt
        replace(source, destination)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(os, "replace", interrupted)
        tvmpatch.export(other, folder, "cpu")
    assert contents() == before

    with pytest.raises(ValueError, match="holds the bundle 'out'"):
        tvmpatch.export(other, folder, "cpu", name="another")
    assert contents() == before

    tvmpatch.export(other, folder, "cpu")
    assert contents()["notes.txt"] == b"mine"
    x = np.ones((1, 1, 4, 4), "f")
    assert (old["k"](x).shape, tvmpatch.load(folder)["k"](x).shape) == ((1, 4, 9), (1, 9, 4))
    (folder / "manifest.json").unlink()
    with pytest.raises(ValueError, match="will not replace"):
        tvmpatch.export(SMALL, folder, "cpu")


def test_two_bundles_in_one_cpp_program(bundle, tmp_path, needs):
    needs("g++")
    small = tvmpatch.export(SMALL, tmp_path / "small", "cpu")
    (tmp_path / "main.cc").write_text("""
        #include "tvmpatch_demo.h"
        #include "tvmpatch_small.h"
        int main() {
          float x[48] = {5}, a[108], b[36];
          return tvmpatch_demo_cut_up(x, a, 1, 4, 4) || tvmpatch_small_k(x, b) || a[0] != 5 || b[0] != 5;
        }
    """)
    for suffix in ("a", "so"):
        libraries = [*bundle.glob(f"*.{suffix}"), *small.glob(f"*.{suffix}")]
        execute("g++", "-Wall", "-Werror", "main.cc", "-I", bundle, "-I", small, *libraries, "-lgomp", cwd=tmp_path)
        assert subprocess.run(tmp_path / "a.out", env={"LD_LIBRARY_PATH": f"{bundle}:{small}"}).returncode == 0


def test_the_static_library_in_a_shared_one_obeys_the_hosts_openmp(bundle, tmp_path):
    (tmp_path / "plugin.c").write_text("""
        #include "tvmpatch_demo.h"
        float x[3 * 200 * 200], columns[27 * 100 * 100];
        int cut(void) { return tvmpatch_demo_cut_up(x, columns, 1, 200, 200); }
    """)
    (tmp_path / "host.c").write_text("""
        #include <omp.h>
        #include <stdlib.h>
        int cut(void);
        int main(void) { return omp_set_num_threads(7), cut() || system("ls /proc/$PPID/task"); }
    """)
    library = bundle / "libtvmpatch_demo.a"
    execute("gcc", "-shared", "-fPIC", "plugin.c", "-I", bundle, library, "-lgomp", "-o", "plugin.so", cwd=tmp_path)
    execute("gcc", "-fopenmp", "host.c", tmp_path / "plugin.so", cwd=tmp_path)
    assert len(execute(tmp_path / "a.out").split()) == 7


@pytest.fixture
def stereo(root, tmp_path):
    """Exports the C example's bundle for a target and moves it; and runs a build of the example on a real pair."""
    pair = [image[200:240, 300:420, 1] for image in data.stereo_motorcycle()[:2]]
    costs = oracle.cost_volume(
        *(x[None, None] for x in pair), [range(1), range(0, -64, -1)], 11, padding="same", metric="l1"
    )
    for name, image in zip("lr", pair):
        Image.fromarray(image).save(tmp_path / f"{name}.pgm")

    def export(target=None):
        return tvmpatch.export(root / "examples/deploy/stereo.json", tmp_path / "stereo", target).rename(
            tmp_path / "moved"
        )

    def run(*command):
        result = subprocess.run(
            [*command, "l.pgm", "r.pgm", "d.pgm"], cwd=tmp_path, env={}, capture_output=True, text=True
        )
        if result.returncode == 0:
            np.testing.assert_array_equal(Image.open(tmp_path / "d.pgm"), costs[0, 0, 0].argmin(0))
            (tmp_path / "d.pgm").unlink()
        return result.returncode, result.stderr

    return export, run


def build_example(root, bundle, folder, *options):
    execute("cmake", "-S", root / "examples/deploy", "-B", folder, f"-Dtvmpatch_stereo_DIR={bundle}", *options)
    execute("cmake", "--build", folder)
    return folder / "stereo"


@on_x86
def test_the_c_example_on_this_and_older_processors(stereo, root, tmp_path, needs):
    needs("cmake", "qemu-x86_64")
    export, run = stereo
    program = build_example(root, export(), tmp_path / "build")
    assert run(program) == (0, "")
    for cpu in ("Nehalem", "Haswell"):
        assert run(shutil.which("qemu-x86_64"), "-cpu", cpu, program)[0] == 0


@on_x86
@pytest.mark.parametrize(
    ("target", "compiler", "emulator"),
    [
        (None, "gcc", ["qemu-x86_64", "-cpu", "Nehalem"]),  # it converts float16 in software
        ("aarch64", "aarch64-linux-gnu-gcc", ["qemu-aarch64", "-L", "/usr/aarch64-linux-gnu"]),
    ],
)
def test_half_precision_there_and_back_on_other_processors(target, compiler, emulator, tmp_path, needs):
    needs(compiler, emulator[0])
    window = {"shape": [1, 2, 9, None], "dtype": "float16", "kernel_size": 3, "stride": 2, "padding": 1}
    listed = [{"name": "cut", "op": "unfold", **window}, {"name": "join", "op": "fold", "reduce": "mean", **window}]
    bundle = tvmpatch.export(listed, tmp_path / "half", target)
    (tmp_path / "main.c").write_text("""
        #include <string.h>
        #include "tvmpatch_half.h"
        uint16_t image[2 * 9 * 37], columns[18 * 5 * 19], back[2 * 9 * 37];
        int main(void) {
          for (int i = 0; i < 2 * 9 * 37; i++) image[i] = 0x3000 + 7 * i;
          if (tvmpatch_half_cut(image, columns, 37) || tvmpatch_half_join(columns, back, 37)) return 2;
          return memcmp(image, back, sizeof image) != 0;
        }
    """)
    execute(compiler, "main.c", "-I", bundle, bundle / "libtvmpatch_half.a", "-lgomp", cwd=tmp_path)
    assert subprocess.run([*emulator, tmp_path / "a.out"]).returncode == 0


@on_x86
def test_a_bundle_for_one_processor_refuses_another(stereo, root, tmp_path, needs):
    needs("cmake", "qemu-x86_64")
    export, run = stereo
    program = build_example(root, export('{"kind": "llvm", "mcpu": "haswell"}'), tmp_path / "build")
    status, message = run(shutil.which("qemu-x86_64"), "-cpu", "Nehalem", program)
    assert status == 1 and "needs a processor with" in message and "avx2" in message


@on_x86
def test_arm(stereo, root, tmp_path, needs):
    needs("cmake", "qemu-aarch64", "aarch64-linux-gnu-gcc")
    export, run = stereo
    bundle = export("aarch64")
    program = build_example(root, bundle, tmp_path / "build", "-DCMAKE_C_COMPILER=aarch64-linux-gnu-gcc")
    assert run(shutil.which("qemu-aarch64"), "-L", "/usr/aarch64-linux-gnu", program) == (0, "")
    with pytest.raises(RuntimeError, match="is for aarch64"):
        tvmpatch.load(bundle)


def test_a_cuda_bundle_builds_with_no_gpu(tmp_path, cli, root):
    cli("export", "unfold", "--shape", "null,3,8,8", "kernel_size=2", "-o", tmp_path / "gpu", "--target", "cuda:sm_90")
    library = tmp_path / "gpu/libtvmpatch_gpu.so"
    assert "void* stream" in (tmp_path / "gpu/tvmpatch_gpu.h").read_text()
    assert (
        not re.search(r"tvm_|cuda|stdc|gomp", execute("readelf", "-d", library))
        and str(root).encode() not in library.read_bytes()
    )
    with pytest.raises(ValueError, match="must be on a GPU"):
        tvmpatch.load(tmp_path / "gpu")["unfold"](np.ones((1, 3, 8, 8), "f"))


@pytest.mark.breadth
def test_the_benchmarks_bundle_is_small(root, tmp_path, cli):
    cli("export", root / "tvmpatch/bench/workloads.json", "-o", tmp_path / "all")
    assert len(json.loads((tmp_path / "all/manifest.json").read_text())["kernels"]) == 18
    assert sum(file.stat().st_size for file in (tmp_path / "all").iterdir()) < 3e6
