"""The AutoPhaseNN network in its two designs, and its losses. Volumes are (n, z, y, x)."""

import math
from collections.abc import Mapping

import torch
from torch import nn

from longhaul.errors import LonghaulError
from longhaul.models.autophasenn.centring import VALID
from longhaul.models.autophasenn.layers import DoubledOutput, Doubling, Mixing
from longhaul.models.autophasenn.physics import FarField
from longhaul.models.autophasenn.recipes import peaks_in_corners
from longhaul.models.autophasenn.settings import SIZE_MULTIPLE, AutoPhaseNNSettings
from longhaul.models.custom.losses import UsersLoss
from longhaul.prepare.samples import MAGNITUDE, OBJECT
from longhaul.shards import Dataset
from longhaul.training.model import Model

SPACE = (1, 2, 3)
TINY = 1e-20
CHECKED_SAMPLES = 16
CALIBRATION_SAMPLES = 256
MIN_SPREAD = 0.01

PUBLISHED_LEAK = 0.01
COMPACT_LEAK = 0.2
MIXING_PER_WIDTH = 16
# The compact design is initialised to predict a sharp-edged ball with no phase. From a blur,
# training learns to fake the edge with a shell of steep phase, which fits the magnitudes but is
# wrong.
BALL_RADIUS = 0.28  # of the crystal's box
BALL_SLOPE_PER_PX = 2.0
EDGE_GAIN = 4.0
OUTPUT_GAIN = 0.1


class AutoPhaseNN(Model):
    def __init__(self, settings: AutoPhaseNNSettings) -> None:
        super().__init__()
        self.settings = settings
        self.fields: tuple[str, ...] = (
            (MAGNITUDE, OBJECT) if settings.loss == "supervised" else (MAGNITUDE,)
        )
        self._own_loss = None
        if not isinstance(settings.loss, str):
            self._own_loss, self.separable = UsersLoss(settings.loss, (MAGNITUDE,)), False
        # decoder1 is the amplitude and decoder2 the phase, as in the authors' state dicts.
        self.encoder = self._encoder()
        self.decoder1, self.decoder2 = self._decoder(), self._decoder()
        self.physics = FarField(settings.size // 2)
        # Convolutions run much faster in this layout.
        self.to(memory_format=torch.channels_last_3d)  # type: ignore[call-overload]

    def forward(self, magnitude: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """Maps centred magnitudes to amplitude in [0, 1) and phase in (-π, π), at half the side."""
        amplitude, phase = self._logits(magnitude.float())
        amplitude, phase = amplitude.sigmoid(), math.pi * phase.tanh()
        # The supervised loss needs no support threshold, since the truth is zero outside.
        if self.settings.loss != "supervised":
            amplitude = amplitude * (amplitude >= self.settings.support)
        return amplitude, phase

    def loss(self, batch: Mapping[str, torch.Tensor]) -> torch.Tensor:
        measured = batch[MAGNITUDE].float()
        amplitude, phase = self(measured)
        with torch.autocast(measured.device.type, enabled=False):
            found = self.physics(amplitude, phase)
            if VALID in batch:
                found, measured = found * batch[VALID], measured * batch[VALID]
            found, measured = self.loss_inputs(self._scaled(found), self._scaled(measured))
            if self._own_loss:
                return self._own_loss(found, measured)
            if self.settings.error == "l1":
                loss = nn.functional.l1_loss(found, measured)
            else:
                loss = (_energy(found - measured) / (_energy(measured) + TINY)).mean()
            if self.settings.loss == "supervised":
                loss = loss + self._object_loss(amplitude, phase, batch[OBJECT])
        return loss

    def calibrate(self, train: Dataset) -> None:
        kinds = {name: train.fields[name].dtype.kind for name in self.fields}
        if kinds[MAGNITUDE] == "c" or kinds.get(OBJECT, "c") != "c":
            found = " and ".join(f"{name} is {train.fields[name].dtype}" for name in self.fields)
            raise LonghaulError(
                f"autophasenn needs a real {MAGNITUDE} and a complex {OBJECT}, but {found}. Check "
                "the dataset's fields."
            )
        # Catch now what would otherwise show only after training. It rarely affects just a few
        # volumes.
        for row in range(0, len(train), len(train) // CHECKED_SAMPLES + 1):
            (volume,) = train.read([row], [MAGNITUDE])[MAGNITUDE]
            if volume.min() < 0 or not volume.any() or peaks_in_corners(volume):
                raise LonghaulError(
                    f"autophasenn cannot learn from sample {train.indices[row]}, whose {MAGNITUDE} "
                    "is negative, empty, or has its peak in the corner. Add a centre step to its "
                    "dataset."
                )

    def _object_loss(
        self, amplitude: torch.Tensor, phase: torch.Tensor, padded: torch.Tensor
    ) -> torch.Tensor:
        truth = _middle(padded, self.settings.size // 2).to(torch.complex64)
        support = amplitude >= self.settings.support
        # A truth that was multiplied by its support contains -0, whose angle is π.
        moduli, angles = truth.abs(), truth.angle() * (truth != 0)
        if self.settings.error == "l1":
            # As published, the mean is over the padded volume.
            differences = (amplitude - moduli).abs() + (phase - angles).abs() * support
            return differences.sum() / padded.numel()
        errors = [
            _energy(amplitude - modulus) + _energy((phase - angle) * modulus * support)
            for modulus, angle in ((moduli, angles), (moduli.flip(SPACE), -angles.flip(SPACE)))
        ]
        return (torch.minimum(*errors) / (_energy(moduli) + TINY)).mean()

    def _scaled(self, magnitude: torch.Tensor) -> torch.Tensor:
        if self.settings.scale == "peak":
            return magnitude / (magnitude.amax(SPACE, keepdim=True) + TINY)
        return _with_unit_power(magnitude) if self.settings.scale == "energy" else magnitude

    def _logits(self, magnitude: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        return self._decoded(self._scaled(magnitude))

    def _decoded(self, volumes: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        code = self.encoder(volumes[..., None].permute(0, 4, 1, 2, 3))
        return self.decoder1(code)[:, 0].float(), self.decoder2(code)[:, 0].float()

    def _unit(self, convolution: nn.Conv3d | nn.ConvTranspose3d) -> list[nn.Module]:
        activation = nn.LeakyReLU(PUBLISHED_LEAK, inplace=True)
        return [convolution, activation, nn.BatchNorm3d(convolution.out_channels)]

    def _encoder(self, first_block: int = 0) -> nn.Sequential:
        layers: list[nn.Module] = []
        before, is_strided = 1, self.settings.down == "stride"
        for block in range(first_block, 4):
            after = self.settings.width * 2**block
            layers += self._unit(nn.Conv3d(before, after, 3, padding=1))
            layers += self._unit(nn.Conv3d(after, after, 3, 2 if is_strided else 1, padding=1))
            layers += [] if is_strided else [nn.MaxPool3d(2)]
            before = after
        return nn.Sequential(*layers)

    def _decoder(self) -> nn.Sequential:
        layers: list[nn.Module] = []
        width, side = self.settings.width, self.settings.size // SIZE_MULTIPLE
        for block, channels in enumerate((4 * width, 2 * width, width)):
            layers += self._unit(nn.Conv3d(2 * channels, channels, 3, padding=1))
            if self.settings.up == "transposed":
                layers += self._unit(nn.ConvTranspose3d(channels, channels, 3, 2, 1, 1))
            else:
                layers += self._unit(nn.Conv3d(channels, channels, 3, padding=1))
                layers.append(Doubling(side * 2**block))
        if self.settings.up == "transposed":
            return nn.Sequential(*layers, nn.Conv3d(width, 1, 3, padding=1))
        return nn.Sequential(*layers[:-1], nn.Identity(), DoubledOutput(width, 4 * side))


class CompactAutoPhaseNN(AutoPhaseNN):
    """A small design that trains in minutes on a CPU. It sees the central quarter of each axis."""

    separable = True

    def __init__(self, settings: AutoPhaseNNSettings) -> None:
        super().__init__(settings)
        # Frozen parameters, so that fine-tuning keeps the statistics that the weights rely on.
        self.root_mean = nn.Parameter(torch.zeros((settings.size // 4,) * 3), requires_grad=False)
        self.root_spread = nn.Parameter(torch.zeros(()), requires_grad=False)
        side = settings.size // 2
        squares = (torch.arange(side) - (side - 1) / 2).square()
        radius_px = (squares[:, None, None] + squares[:, None] + squares).sqrt()
        self.ball: torch.Tensor
        self.register_buffer("ball", BALL_SLOPE_PER_PX * (BALL_RADIUS * side - radius_px), False)
        for decoder in (self.decoder1, self.decoder2):
            decoder[-1].get_parameter("weight").data *= OUTPUT_GAIN

    def calibrate(self, train: Dataset) -> None:
        super().calibrate(train)
        if self.root_spread:
            return
        chosen = range(0, len(train), len(train) // CALIBRATION_SAMPLES + 1)
        volumes = (torch.from_numpy(train.read([n], [MAGNITUDE])[MAGNITUDE]) for n in chosen)
        roots = torch.cat([self._roots(volume.float()) for volume in volumes]).double()
        mean = roots.mean(0)
        self.root_mean.copy_(mean)
        # One sample, or copies of it, have no spread.
        self.root_spread.copy_((roots - mean).square().mean().sqrt().clamp(min=MIN_SPREAD))

    def _roots(self, magnitude: torch.Tensor) -> torch.Tensor:
        return _with_unit_power(_middle(magnitude, self.settings.size // 4).clamp(min=0)).sqrt()

    def _logits(self, magnitude: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        spread = torch.where(self.root_spread > 0, self.root_spread, 1)
        amplitude, phase = self._decoded((self._roots(magnitude) - self.root_mean) / spread)
        return self.ball + EDGE_GAIN * amplitude, phase

    def _unit(self, convolution: nn.Conv3d | nn.ConvTranspose3d) -> list[nn.Module]:
        nn.init.kaiming_normal_(convolution.weight, COMPACT_LEAK)
        nn.init.zeros_(convolution.get_parameter("bias"))
        return [convolution, nn.LeakyReLU(COMPACT_LEAK, inplace=True)]

    def _encoder(self, first_block: int = 2) -> nn.Sequential:
        width, side = self.settings.width, self.settings.size // SIZE_MULTIPLE
        mixing = Mixing(8 * width * side**3, MIXING_PER_WIDTH * width, COMPACT_LEAK)
        return super()._encoder(first_block).append(mixing)


def _middle(volumes: torch.Tensor, side: int) -> torch.Tensor:
    start = volumes.shape[-1] // 2 - side // 2
    kept = slice(start, start + side)
    return volumes[:, kept, kept, kept]


def _energy(volumes: torch.Tensor) -> torch.Tensor:
    return volumes.square().sum(SPACE)


def _with_unit_power(volumes: torch.Tensor) -> torch.Tensor:
    return volumes * (volumes.square().mean(SPACE, keepdim=True) + TINY).rsqrt()


def build(settings: AutoPhaseNNSettings, shapes: Mapping[str, tuple[int, ...]]) -> AutoPhaseNN:
    network = (CompactAutoPhaseNN if settings.design == "compact" else AutoPhaseNN)(settings)
    if shapes.get(VALID) == (settings.size,) * 3:
        network.fields += (VALID,)
    return network
