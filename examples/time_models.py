"""Public models with random weights, timed as they come and after `tvmpatch.torch.convert`.

It needs transformers. RAFT is timed if torchvision is installed too. The argument `cuda` times them on a GPU.
"""

import copy
import functools
import importlib.util
import sys

import torch
import transformers

from tvmpatch.backends import BACKENDS
from tvmpatch.measure import timing
from tvmpatch.torch import convert

LAST_STAGES = ["stage2", "stage3", "stage4"]


def detector(name, size, text=False, **options):
    model = getattr(transformers, f"{name}Model")(getattr(transformers, f"{name}Config")(**options))
    inputs = {"pixel_values": torch.rand(1, 3, *size)}
    if text:
        inputs["input_ids"] = torch.tensor([[101, 1037, 4937, 1012, 102]])
    return model, lambda model: model(**inputs).last_hidden_state


def mask2former():
    model = transformers.Mask2FormerModel(transformers.Mask2FormerConfig())
    image = torch.rand(1, 3, 384, 384)
    return model, lambda model: model(image).pixel_decoder_last_hidden_state


def raft():
    from torchvision.models.optical_flow import raft_large

    images = torch.rand(2, 1, 3, 368, 496).unbind()
    return raft_large(), lambda model: model(*images, num_flow_updates=12)[-1]


MODELS = {
    "Deformable DETR": lambda: detector(
        "DeformableDetr", (480, 640), backbone_config=transformers.ResNetConfig(out_features=LAST_STAGES)
    ),
    "Grounding DINO": lambda: detector("GroundingDino", (480, 640), text=True),
    "RT-DETR": lambda: detector("RTDetr", (640, 640)),
    "D-FINE": lambda: detector("DFine", (640, 640)),
    "Mask2Former": mask2former,
}
if importlib.util.find_spec("torchvision"):
    MODELS["RAFT"] = raft


def train(run, model):
    model.zero_grad()
    run(model).square().mean().backward()


def main(device="cpu", rounds=3):
    torch.set_default_device(device)
    timing.keep_freed_pages()
    for name, build in MODELS.items():
        torch.manual_seed(0)
        stock, run = build()
        both = {"stock": stock.eval(), "tvmpatch": convert(copy.deepcopy(stock))}
        inference = {key: functools.partial(torch.no_grad()(run), model) for key, model in both.items()}
        # A detector ranks its queries, and rounding may swap two that nearly tie.
        assert torch.isclose(inference["tvmpatch"](), inference["stock"](), 1e-2, 1e-2).float().mean() > 0.95
        training = {key: functools.partial(train, run, model) for key, model in both.items()}
        for kind, calls in (("inference", inference), ("training", training)):
            times = timing.race(calls, rounds, BACKENDS[device].clocks["wall"])
            theirs, ours = times["stock"], times["tvmpatch"]
            print(f"{name} {kind}: {1000 * theirs:.0f} ms to {1000 * ours:.0f}, {theirs / ours:.2f}x", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:2])
