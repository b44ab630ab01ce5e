"""The call on tensors as torch.compile sees it. Marking it imports Dynamo, which an eager call should not wait for."""

import torch

from . import dispatch

# Dynamo then runs it on fake tensors, rather than reading the argument checks.
call = torch.compiler.allow_in_graph(dispatch.call)
