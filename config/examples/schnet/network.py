"""SchNet: continuous-filter convolutions over the atoms of a batch of molecules."""

import math

import torch
from torch import nn

GAUSSIAN_SPACING = 0.2  # Å
GAUSSIAN_GAMMA = 10.0  # per Å²
ELEMENTS = 10


class ShiftedSoftplus(nn.Module):
    def forward(self, values):
        return nn.functional.softplus(values) - math.log(2)


def dense(inputs, hidden, outputs):
    return nn.Sequential(nn.Linear(inputs, hidden), ShiftedSoftplus(), nn.Linear(hidden, outputs))


class Interaction(nn.Module):
    def __init__(self, features, gaussians):
        super().__init__()
        self.filters = dense(gaussians, features, features).append(ShiftedSoftplus())
        self.before = nn.Linear(features, features, bias=False)
        self.after = dense(features, features, features)

    def forward(self, atoms, senders, receivers, expanded, envelope):
        messages = self.before(atoms).index_select(0, senders) * self.filters(expanded) * envelope
        summed = messages.new_zeros(atoms.shape).index_add(0, receivers, messages)
        return atoms + self.after(summed)


class SchNet(nn.Module):
    def __init__(self, features, interactions, cutoff):
        super().__init__()
        self.cutoff = cutoff
        self.register_buffer("centres", torch.arange(0, cutoff, GAUSSIAN_SPACING), persistent=False)
        self.embedding = nn.Embedding(ELEMENTS, features)
        self.interactions = nn.ModuleList(
            Interaction(features, len(self.centres)) for _ in range(interactions)
        )
        self.readout = dense(features, features // 2, 1)

    def forward(self, z, pos, edge_index, owner, ptr):
        """The atoms of all molecules, end to end → each molecule's energy.

        `owner` has each atom's molecule, and `ptr` each molecule's first atom and then their count.
        """
        senders, receivers = edge_index
        distances = (pos[senders] - pos[receivers]).norm(dim=1, keepdim=True)
        expanded = torch.exp(-GAUSSIAN_GAMMA * (distances - self.centres) ** 2)
        # It falls smoothly to 0, so the energy does not jump when an atom crosses the cutoff.
        envelope = (torch.cos(distances * math.pi / self.cutoff) + 1) / 2
        atoms = self.embedding(z)
        for interaction in self.interactions:
            atoms = interaction(atoms, senders, receivers, expanded, envelope)
        energies = self.readout(atoms)[:, 0]
        return energies.new_zeros(len(ptr) - 1).index_add(0, owner, energies)
