"""Other releases of PyTorch and JAX. `make test-oldest` runs the front ends' tests on the oldest that are supported."""

import re

import pytest

from tvmpatch.frontends import jax
from tvmpatch.frontends.torch import private


def test_the_readme_and_the_makefile_name_the_oldest_versions(root):
    torch_version, jax_version = (".".join(map(str, each.OLDEST)) for each in (private, jax))
    assert f"PyTorch {torch_version} and JAX {jax_version}" in (root / "README.md").read_text()
    assert re.search(f"pytorch-cpu={torch_version}.0.*jax=={jax_version}.0", (root / "Makefile").read_text(), re.DOTALL)


def test_older_ones_are_refused_by_name(python):
    script = """
        import jax, numpy as np, torch, tvmpatch
        torch.__version__, jax.__version__, jax.__version_info__ = "2.4.1+cpu", "0.4.38", (0, 4, 38)
        for library in (np, torch, jax.numpy):
            try:
                print(tvmpatch.unfold(library.ones((1, 1, 3, 3)), 2).sum())
            except RuntimeError as error:
                print(error)
    """
    assert python(script).splitlines() == [
        "16.0",
        "tvmpatch needs PyTorch 2.6 or newer, and this is 2.4.1+cpu",
        "tvmpatch needs JAX 0.5 or newer, and this is 0.4.38",
    ]


@pytest.mark.parametrize("kept", ["^$", "transforms_active|dispatch_stack|function_mode"])
def test_calls_work_with_none_of_pytorchs_private_names(kept, python):
    """With those that tell whether PyTorch is watching, a call takes the short way, which uses the others."""
    script = """
        import pkgutil, re, sys, torch, tvmpatch
        from torch.nn import functional as F
        resolve = pkgutil.resolve_name
        pkgutil.resolve_name = lambda name: resolve(
            f"{name}_missing" if name.startswith("torch") and not re.search(sys.argv[1], name) else name
        )
        for side in (8, 8, 8, 400, 400, 400):
            x = torch.rand(1, 2, side, side, requires_grad=True)
            results = [f(x, 3) for f in (tvmpatch.unfold, F.unfold)]
            torch.testing.assert_close(*results)
            torch.testing.assert_close(*(torch.autograd.grad(each.square().sum(), x) for each in results))
        torch.testing.assert_close(*(torch.vmap(lambda x: f(x, 3))(x) for f in (tvmpatch.unfold, F.unfold)))
        tangents = (torch.func.jvp(lambda x: f(x, 3), (x,), (x,)) for f in (tvmpatch.unfold, F.unfold))
        torch.testing.assert_close(*tangents)
        from tvmpatch.frontends.torch import private
        assert not private.counts_storage_users
    """
    python(script, kept)
