"""A small DeepLabv3+ with DeepCAM's decoder, which learns to upsample to full resolution."""

import torch
from torch import nn


def block(channels, width, size=3, stride=1, dilation=1):
    padding = dilation * (size // 2)
    convolution = nn.Conv2d(channels, width, size, stride, padding, dilation, bias=False)
    return nn.Sequential(convolution, nn.BatchNorm2d(width), nn.ReLU())


def doubling(channels, width):
    convolution = nn.ConvTranspose2d(channels, width, 4, stride=2, padding=1, bias=False)
    return nn.Sequential(convolution, nn.BatchNorm2d(width), nn.ReLU())


class DeepLab(nn.Module):
    def __init__(self, width=16, channels=16, classes=3, dilations=(1, 2, 4)):
        super().__init__()
        self.stem = nn.Sequential(block(channels, width, stride=2), block(width, width))
        self.encoder = block(width, 2 * width, stride=2)
        # Atrous spatial pyramid pooling: the same features, seen at several scales.
        self.pyramid = nn.ModuleList(block(2 * width, width, dilation=d) for d in dilations)
        self.merge = nn.Sequential(block(len(dilations) * width, width, 1), doubling(width, width))
        self.decoder = nn.Sequential(block(2 * width, width), doubling(width, width))
        self.head = nn.Conv2d(width, classes, 1)

    def forward(self, fields):
        """(samples, channels, rows, columns) → logits, (samples, classes, rows, columns)."""
        early = self.stem(fields)
        features = self.encoder(early)
        context = self.merge(torch.cat([scale(features) for scale in self.pyramid], 1))
        return self.head(self.decoder(torch.cat([context, early], 1)))
