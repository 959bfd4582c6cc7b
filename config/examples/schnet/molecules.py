"""Molecule-like graphs with a made-up energy. Lengths are in ångström."""

import numpy as np

# Carbon, nitrogen, oxygen and hydrogen.
ATOMIC_NUMBERS = np.array([6, 7, 8, 1])
VALENCES = np.array([4, 3, 2, 1])
RADII = np.array([0.76, 0.71, 0.66, 0.31])
WELL_DEPTHS = np.array([0.4, 0.3, 0.25, 0.15])
MORSE_STIFFNESS = 1.5
THERMAL_NOISE = 0.06


class Molecules:
    """`count` random trees of 4 to 16 atoms, each in several slightly different conformers."""

    def __init__(self, count, conformers):
        self.count, self.conformers = count, conformers

    def __len__(self):
        return self.count * self.conformers

    def __getitem__(self, index):
        molecule = index // self.conformers
        kinds, pos = grow(np.random.default_rng([0, molecule]))
        pos = pos + np.random.default_rng([1, index]).normal(0, THERMAL_NOISE, pos.shape)
        return {
            "z": ATOMIC_NUMBERS[kinds],
            "pos": pos.astype("float32"),
            "energy": np.float32(morse_energy(kinds, pos)),
            "molecule": molecule,
        }


def grow(rng):
    """Bonds new atoms to those with a free valence, in the least crowded of a few directions."""
    kinds, pos, free = [0], np.zeros((1, 3)), [VALENCES[0]]
    size = rng.integers(4, 17)
    while len(kinds) < size and any(free):
        parent, kind = rng.choice(np.flatnonzero(free)), rng.integers(len(ATOMIC_NUMBERS))
        directions = rng.normal(size=(12, 3))
        directions /= np.linalg.norm(directions, axis=1, keepdims=True)
        places = pos[parent] + directions * (RADII[kinds[parent]] + RADII[kind])
        crowding = np.exp(-2 * np.linalg.norm(places[:, None] - pos, axis=2)).sum(1)
        pos = np.vstack([pos, places[crowding.argmin()]])
        kinds.append(kind)
        free.append(VALENCES[kind] - 1)
        free[parent] -= 1
    return np.array(kinds), pos


def morse_energy(kinds, pos):
    """A Morse potential between every two atoms."""
    first, second = np.triu_indices(len(kinds), 1)
    distances = np.linalg.norm(pos[first] - pos[second], axis=1)
    stretch = distances - RADII[kinds[first]] - RADII[kinds[second]]
    depths = np.sqrt(WELL_DEPTHS[kinds[first]] * WELL_DEPTHS[kinds[second]])
    return (depths * ((1 - np.exp(-MORSE_STIFFNESS * stretch)) ** 2 - 1)).sum()


def neighbours(pos, cutoff):
    """The pairs of atoms within the cutoff, in both directions: (2, edges)."""
    distances = np.linalg.norm(pos[:, None] - pos, axis=2)
    return np.stack(np.nonzero((distances < cutoff) & ~np.eye(len(pos), dtype=bool)))
