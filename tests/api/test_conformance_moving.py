"""Results and gradients that the upstream versions of the moving windows gave."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch

import tvmpatch
from tvmpatch.backends import CPU

FILES = {file.stem: np.load(file) for file in sorted((Path(__file__).parents[1] / "lookups").glob("*.npz"))}
CASES = [(function, case) for function, stored in FILES.items() for case in json.loads(str(stored["cases"]))]


def call(function, arrays, options):
    if function.startswith("CorrBlock"):
        return getattr(tvmpatch, function)(arrays["fmap1"], arrays["fmap2"], **options)(arrays["coords"])
    return getattr(tvmpatch, function)(**arrays, **options)


def load(function, case):
    prefix = f"{case['id']}."
    stored = {key.removeprefix(prefix): FILES[function][key] for key in FILES[function] if key.startswith(prefix)}
    return {name: stored[name] for name in case["inputs"]}, stored


def test_all_cases_are_found():
    assert len(CASES) == 96


@pytest.mark.parametrize(("function", "case"), CASES, ids=[f"{function}-{case['id']}" for function, case in CASES])
def test_case(function, case, monkeypatch):
    check(function, case)
    if function.startswith("CorrBlock"):  # as on larger images
        monkeypatch.setattr(CPU, "lookup_costs", (0, 1e9, 0))
        check(function, case)


def check(function, case):
    arrays, stored = load(function, case)
    np.testing.assert_allclose(call(function, arrays, case["kwargs"]), stored["y"], 2e-4, 2e-4, strict=True)
    tensors = {name: torch.tensor(x, requires_grad=f"d_{name}" in case["grads"]) for name, x in arrays.items()}
    call(function, tensors, case["kwargs"]).backward(torch.tensor(stored["dy"]))
    for name in case["grads"]:
        np.testing.assert_allclose(tensors[name[2:]].grad, stored[name], 2e-4, 2e-4, strict=True, err_msg=name)
