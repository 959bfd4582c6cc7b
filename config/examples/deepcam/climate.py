"""Generated stand-ins for DeepCAM's climate snapshots: 16 fields, and a class for each pixel."""

import numpy as np
from scipy.ndimage import gaussian_filter

CHANNELS = 16
CYCLONE, RIVER = 1, 2


class Snapshots:
    """Smooth weather, with a round cyclone and a long, narrow river in each snapshot."""

    def __init__(self, count, rows, columns):
        self.count, self.shape = count, (rows, columns)
        # How strongly each field, such as pressure or water vapour, responds to each event.
        self.response = np.random.default_rng(0).normal(size=(CHANNELS, 2))

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        rng = np.random.default_rng([1, index])
        cyclone = self._event(rng, length=2.2, width=2.2)
        river = self._event(rng, length=12, width=2)
        label = np.select([cyclone > 0.5, river > 0.5], [CYCLONE, RIVER])
        weather = gaussian_filter(rng.normal(size=(CHANNELS, *self.shape)), (0, 2, 2))
        fields = weather + np.tensordot(self.response, [cyclone, river], 1)
        fields += rng.normal(0, 0.3, fields.shape)
        return fields.astype(np.float32), label.astype(np.uint8)

    def _event(self, rng, length, width):
        """An intensity that peaks at 1, and is 0.5 on an ellipse with these half-axes."""
        centre = rng.uniform(0.15, 0.85, 2) * self.shape
        y, x = np.indices(self.shape) - centre[:, None, None]
        turned = (x + 1j * y) * np.exp(1j * rng.uniform(0, np.pi))
        return 0.5 ** ((turned.real / length) ** 2 + (turned.imag / width) ** 2)
