"""A repeated call skips the checks, so all that they looked at must tell calls apart."""

import numpy as np
import pytest
import torch
from torch.nn import functional as F

import tvmpatch
from tvmpatch import jit
from tvmpatch.frontends import calls

X = np.random.default_rng(0).random((2, 3, 6, 6), np.float32)
SHIFTS = [range(-1, 2)] * 2


@pytest.mark.parametrize("array", [np.asarray, torch.tensor, lambda x: torch.tensor(x, requires_grad=True)])
def test_a_repeated_call_is_not_planned_again(array, monkeypatch):
    x, table = array(X), array(np.ones((2, 2), np.float32))
    patches, table = tvmpatch.extract(x, 2), table.detach() if torch.is_tensor(table) else table
    every = [
        lambda: tvmpatch.unfold(x, [3, 3], padding=1),
        lambda: tvmpatch.cost_volume(a=x, b=x, shifts=SHIFTS),
        lambda: tvmpatch.combine(patches, x.shape[2:], weights=table),
        lambda: tvmpatch.unfold(x[:, :, ::2], 2),
    ]
    first = [call() for call in every]
    monkeypatch.setattr(calls, "call", None)
    for call, expected in zip(every, first):
        assert (again := call()) is not expected and (again == expected).all()
        assert getattr(again, "requires_grad", None) == getattr(x, "requires_grad", None)


@pytest.mark.parametrize("array", [np.array, torch.tensor])
def test_a_repeated_call_fills_each_new_out(array, monkeypatch):
    x, other = array(X), array(X[::-1].copy())
    heads = array(X[..., None].repeat(2, -1))
    every = [
        lambda **out: tvmpatch.unfold(x, 3, **out),
        lambda **out: tvmpatch.unfold(x[:, :, ::2], 2, **out),
        lambda **out: tvmpatch.cost_volume(x, other, SHIFTS, **out),
        lambda **out: tvmpatch.na2d(heads, 2 * heads, 3 * heads, 3, **out),
    ]
    first = [call(out=0 * call()) for call in every]
    monkeypatch.setattr(calls, "call", None)
    for call, expected in zip(every, first):
        out = 0 * expected
        assert call(out=out) is out and (out == expected).all() and out.any()


@pytest.mark.parametrize("array", [np.array, torch.tensor])
def test_a_repeated_call_still_refuses_an_out_that_overlaps(array):
    x = array(X)
    tvmpatch.unfold(x, 1, out=array(X).reshape(2, 3, 36))
    with pytest.raises(ValueError, match=r"^unfold: out must not overlap"):
        tvmpatch.unfold(x, 1, out=x.reshape(2, 3, 36))


def test_a_repeated_call_still_refuses_a_read_only_out():
    out = tvmpatch.unfold(X, 2, out=tvmpatch.unfold(X, 2))
    out.flags.writeable = False
    with pytest.raises(ValueError, match="read-only"):
        tvmpatch.unfold(X, 2, out=out)


def test_autograd_sees_a_repeated_call_with_out():
    x, learned = torch.tensor(X), torch.tensor(X, requires_grad=True)
    for _ in range(3):
        out = tvmpatch.unfold(x, 2, out=tvmpatch.unfold(x, 2))
        loss = (out * learned.sum()).sum()
        tvmpatch.unfold(x, 2, out=out)
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            loss.backward()
        assert tvmpatch.unfold(learned, 2, out=out).requires_grad


def test_equal_arguments_that_differ():
    tvmpatch.unfold(X, 2)
    with pytest.raises(TypeError):
        tvmpatch.unfold(X, 2.0)
    values = [0.0, -0.0, np.uint8(255), np.int8(-1)] * 2
    corners = [tvmpatch.extract(X, 2, padding=1, pad_value=value).flat[0] for value in values]
    assert np.array(corners).tobytes() == np.array(values, np.float32).tobytes()


def test_arguments_that_change_in_place():
    kernel, table, patches = [2, 2], np.ones((2, 2), np.float32), tvmpatch.extract(X, 2)
    before = tvmpatch.unfold(X, kernel), tvmpatch.combine(patches, 6, weights=table)
    kernel[0], table[:] = 3, 2
    assert tvmpatch.unfold(X, kernel).shape[1] == before[0].shape[1] * 3 // 2
    np.testing.assert_array_equal(tvmpatch.combine(patches, 6, weights=table), 2 * before[1])


def test_arrays_that_look_alike():
    expected = tvmpatch.unfold(X, 2)
    odd = np.zeros(X.nbytes + 1, np.uint8)[1:].view(np.float32).reshape(X.shape)
    odd[...] = X
    for x in (odd, X.astype(">f4"), X[::-1].copy()[::-1], X.mT.copy().mT) * 2:
        np.testing.assert_array_equal(tvmpatch.unfold(x, 2), expected)
    with pytest.raises(TypeError, match="masked"):
        tvmpatch.unfold(np.ma.masked_less(X, 0.5), 2)


def test_tensors_that_look_alike():
    x, z = torch.tensor(X), torch.tensor(X + 1j)
    for each in (x, x._neg_view(), z, z.conj(), torch._efficientzerotensor(X.shape)) * 2:
        assert torch.equal(tvmpatch.unfold(each, 2), F.unfold(each.clone(), 2))
    assert tvmpatch.unfold(x.to("meta"), 2).is_meta and tvmpatch.unfold(x.to("meta")[1:], 2).is_meta
    assert tvmpatch.unfold(x[1:], 2).any() and not tvmpatch.unfold(torch._efficientzerotensor(X.shape)[1:], 2).any()
    for nbytes in (8, 0):
        x.untyped_storage().resize_(nbytes)
        with pytest.raises(ValueError, match="storage"):
            tvmpatch.unfold(x, 2)


def test_autograds_modes_are_heeded():
    x = torch.tensor(X, requires_grad=True)
    for _ in range(3):
        with torch.no_grad():
            assert not tvmpatch.unfold(x, 2).requires_grad
        with torch.inference_mode():
            assert tvmpatch.unfold(x, 2).is_inference()
        for twice in (False, True):
            (own,), (theirs,) = (
                torch.autograd.grad(unfold(x, 2).square().sum(), x, create_graph=twice)
                for unfold in (tvmpatch.unfold, F.unfold)
            )
            torch.testing.assert_close(own, theirs)
            assert own.requires_grad == twice


def test_observers_see_repeated_calls(monkeypatch):
    tvmpatch.unfold(X, 2)
    jit.observers.append((ran := []).append)
    try:
        tvmpatch.unfold(X, 2)
    finally:
        jit.observers.pop()
    assert [op.name for op in ran] == ["extract"]
