"""The baselines: the published recipes as a plain PyTorch script would have them.

They use float32, torch's default layout and layers, a stock DataLoader, and nothing of longhaul's.
"""

import math

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

EPOCHS, HALF_CYCLE_EPOCHS, RATE = 60, 6, 1e-3


def pair_2d(before, after):
    first, second = nn.Conv2d(before, after, 3, padding=1), nn.Conv2d(after, after, 3, padding=1)
    return [first, nn.ReLU(), second, nn.ReLU()]


def pair_3d(before, after):
    layers = []
    for channels in (before, after):
        layers += [nn.Conv3d(channels, after, 3, padding=1), nn.LeakyReLU(), nn.BatchNorm3d(after)]
    return layers


class PtychoNN(nn.Module):
    BATCH = 64

    def __init__(self, width=32):
        super().__init__()
        self.encoder, self.amplitude, self.phase = nn.Sequential(), nn.Sequential(), nn.Sequential()
        for before, after in ((1, width), (width, 2 * width), (2 * width, 4 * width)):
            self.encoder.extend([*pair_2d(before, after), nn.MaxPool2d(2)])
        for decoder in (self.amplitude, self.phase):
            for before, after in ((4, 4), (4, 2), (2, 2)):
                decoder.extend(pair_2d(before * width, after * width))
                decoder.append(nn.Upsample(scale_factor=2, mode="bilinear"))
            decoder.append(nn.Conv2d(2 * width, 1, 3, padding=1))

    def forward(self, frames):
        code = self.encoder(frames[:, None])
        return self.amplitude(code)[:, 0].sigmoid(), math.pi * self.phase(code)[:, 0].tanh()

    def loss(self, frames, amplitude, phase):
        found = self(frames)
        return nn.functional.l1_loss(found[0], amplitude) + nn.functional.l1_loss(found[1], phase)


class AutoPhaseNN(nn.Module):
    BATCH = 16

    def __init__(self, width=32):
        super().__init__()
        self.encoder, before = nn.Sequential(), 1
        self.decoder1, self.decoder2 = nn.Sequential(), nn.Sequential()
        for after in (width, 2 * width, 4 * width, 8 * width):
            self.encoder.extend([*pair_3d(before, after), nn.MaxPool3d(2)])
            before = after
        for decoder in (self.decoder1, self.decoder2):
            for after in (4 * width, 2 * width, width):
                decoder.extend(pair_3d(2 * after, after))
                decoder.append(nn.Upsample(scale_factor=2, mode="trilinear", align_corners=True))
            decoder.append(nn.Conv3d(width, 1, 3, padding=1))

    def forward(self, magnitude):
        code = self.encoder(magnitude[:, None])
        amplitude, phase = self.decoder1(code)[:, 0].sigmoid(), self.decoder2(code)[:, 0].tanh()
        return amplitude * (amplitude >= 0.1), math.pi * phase

    def loss(self, magnitude):
        amplitude, phase = self(magnitude)
        crystal = torch.complex(amplitude * phase.cos(), amplitude * phase.sin())
        padded, space = nn.functional.pad(crystal, [amplitude.shape[-1] // 2] * 6), (1, 2, 3)
        found = torch.fft.fftshift(torch.fft.fftn(padded, dim=space), space).abs()
        return nn.functional.l1_loss(found, magnitude)


class UNet(nn.Module):
    BATCH = 8

    def __init__(self, width=32, depth=4):
        super().__init__()

        def block(before, after):
            first, _, second, _ = pair_2d(before, after)
            normed = ([each, nn.BatchNorm2d(after), nn.ReLU()] for each in (first, second))
            return nn.Sequential(*(layer for layers in normed for layer in layers))

        widths = [width * 2**level for level in range(depth + 1)]
        self.down = nn.ModuleList(map(block, [1, *widths], widths))
        self.doubling = nn.ModuleList(nn.ConvTranspose2d(2 * n, n, 2, 2) for n in widths[-2::-1])
        self.up = nn.ModuleList(block(2 * n, n) for n in widths[-2::-1])
        self.head = nn.Conv2d(width, 2, 1)

    def forward(self, images):
        levels = [self.down[0](images)]
        for block in self.down[1:]:
            levels.append(block(nn.functional.max_pool2d(levels[-1], 2)))
        values = levels.pop()
        for doubling, block in zip(self.doubling, self.up, strict=True):
            values = block(torch.cat([levels.pop(), doubling(values)], 1))
        return self.head(values)

    def loss(self, images, labels):
        return nn.functional.cross_entropy(self(images), labels.long())


def train(network, samples, val=None, epochs=EPOCHS):
    """Yields after each epoch, with its validation loss. Samples are tuples of tensors."""
    loader = DataLoader(TensorDataset(*samples), network.BATCH, shuffle=True)
    optimiser = torch.optim.Adam(network.parameters(), RATE)
    schedule = torch.optim.lr_scheduler.CyclicLR(
        optimiser,
        RATE / 10,
        RATE,
        step_size_up=HALF_CYCLE_EPOCHS * len(loader),
        mode="triangular2",
        cycle_momentum=False,
    )
    for _ in range(epochs):
        network.train()
        for batch in loader:
            optimiser.zero_grad()
            network.loss(*batch).backward()
            optimiser.step()
            schedule.step()
        yield val and validate(network, val)


@torch.no_grad()
def validate(network, samples):
    network.eval()
    batches = DataLoader(TensorDataset(*samples), network.BATCH)
    return sum(network.loss(*batch).item() * len(batch[0]) for batch in batches) / len(samples[0])


@torch.no_grad()
def infer(network, inputs):
    network.eval()
    outputs = [network(*batch) for batch in DataLoader(TensorDataset(inputs), network.BATCH)]
    return [torch.cat(pieces).numpy() for pieces in zip(*outputs, strict=True)]
