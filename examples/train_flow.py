"""Train a small PWC-style network to find how far a photograph was shifted."""

import torch
from skimage import data
from torch import nn
from torch.nn import functional as F

from tvmpatch.torch import Correlation

REACH, CROP, STEPS = 3, 48, 100


class Flow(nn.Module):
    """Features at half resolution, a cost volume between them, and a decoder."""

    def __init__(self):
        super().__init__()
        self.features = nn.Sequential(nn.Conv2d(3, 16, 5, 2, 2), nn.LeakyReLU(0.1), nn.Conv2d(16, 16, 3, padding=1))
        self.correlation = Correlation(pad_size=REACH, max_displacement=REACH)
        costs = (2 * REACH + 1) ** 2
        self.decoder = nn.Sequential(nn.Conv2d(costs, 32, 1), nn.LeakyReLU(0.1), nn.Conv2d(32, 2, 3, padding=1))

    def forward(self, first, second):
        costs = self.correlation(*(F.normalize(F.instance_norm(self.features(image))) for image in (first, second)))
        return self.decoder((30 * F.avg_pool2d(costs, 7, 1, 3)).softmax(1) * 10)


def pairs(photo, count):
    corners = torch.randint(2 * REACH, 400, (count, 2))
    flows = torch.randint(-2 * REACH, 2 * REACH + 1, (count, 2))
    crops = [torch.stack([photo[:, y : y + CROP, x : x + CROP] for y, x in at]) for at in (corners, corners - flows)]
    return *crops, flows[:, :, None, None] / 2


def main():
    torch.manual_seed(0)
    photo = torch.from_numpy(data.astronaut()).permute(2, 0, 1) / 255 - 0.5
    model = Flow()
    losses = []
    optimizer = torch.optim.Adam(model.parameters(), 5e-3)
    for step in range(STEPS):
        first, second, flow = pairs(photo, 16)
        loss = (model(first, second) - flow).norm(dim=1).mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
        if step % 10 == 0:
            print(f"step {step}: end-point error {losses[-1]:.2f}")
    start = sum(losses[:3]) / 3
    end = sum(losses[-3:]) / 3
    print(f"The error fell from {start:.2f} to {end:.2f}")
    assert end < 0.7 * start


if __name__ == "__main__":
    main()
