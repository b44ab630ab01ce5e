"""Reading `--target`."""

import json

from ..backends import BACKENDS
from ..core.targets import Target

EXPECTED = "cpu, cuda, cuda:sm_90, aarch64, or a TVM target in JSON for x86-64, AArch64 or CUDA"


def parse_target(text: str) -> Target:
    for backend in BACKENDS.values():
        target = backend.named_target(text)
        if target:
            return target
    by_kind = {backend.tvm_kind: backend for backend in BACKENDS.values()}
    try:
        options = json.loads(text)
        if options["kind"] not in by_kind or any(key.startswith("fast-math") for key in options):
            raise ValueError(f"its kind must be {' or '.join(by_kind)}, with no fast-math")
        return by_kind[options["kind"]].codegen.target_from(options)
    except (ValueError, TypeError, KeyError) as error:
        reason = " ".join(str(error).split())
        raise ValueError(f"a target is {EXPECTED}; got {text!r} ({reason})") from None
