"""Masked autoencoding (He et al., 2022) on a torchvision ViT: redraw the patches that were hidden."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torchvision.models import VisionTransformer

from mabn_fast.errors import UserError
from mabn_fast.models.auxiliary import Auxiliary, Views

_VISIBLE = 0.25
_MAX_PATCHES = 256  # the random numbers that an image carries


class MaskedAutoencoder(Auxiliary):
    def __init__(self, backbone: nn.Module, width: int) -> None:
        super().__init__()
        if not isinstance(backbone, VisionTransformer):
            raise UserError("--auxiliary mae needs a ViT of torchvision's, such as vit_b_16.")
        patches = backbone.seq_length - 1
        if not 2 <= patches <= _MAX_PATCHES:
            raise UserError(
                f"--auxiliary mae takes 2 to {_MAX_PATCHES} patches, not {patches}: change --image-size."
            )
        pixels = backbone.conv_proj.in_channels * backbone.patch_size**2
        self.head = _Decoder(backbone.hidden_dim, width, patches, pixels)

    def forward(self, backbone: VisionTransformer, batch: Views) -> tuple[Tensor, Tensor]:
        images, encoder = batch.augmented(), backbone.encoder
        tokens = backbone.conv_proj(images).flatten(2).mT + encoder.pos_embedding[:, 1:]
        order = batch.uniform(tokens.shape[1]).argsort(dim=1, stable=True)
        shown = max(round(_VISIBLE * tokens.shape[1]), 1)
        visible, hidden = order[:, :shown], order[:, shown:]

        first = (backbone.class_token + encoder.pos_embedding[:, :1]).expand(len(images), -1, -1)
        encoded = encoder.ln(encoder.layers(torch.cat([first, _pick(tokens, visible)], dim=1)))
        drawn = self.head(encoded, order)[:, -hidden.shape[1] :]
        patches = _pick(F.unfold(images, backbone.patch_size, stride=backbone.patch_size).mT, hidden)
        return backbone(images), (drawn - F.layer_norm(patches, patches.shape[2:])).square().mean((1, 2))


class _Decoder(nn.Module):
    def __init__(self, encoder_width: int, width: int, patches: int, pixels: int) -> None:
        super().__init__()
        self.embed = nn.Linear(encoder_width, width)
        self.position = nn.Parameter(0.02 * torch.randn(patches, width))
        self.blank = nn.Parameter(0.02 * torch.randn(width))
        heads = 8 if width % 8 == 0 else 1
        blocks = [
            nn.TransformerEncoderLayer(
                width, heads, 4 * width, 0.0, "gelu", batch_first=True, norm_first=True
            )
            for _ in range(2)
        ]
        self.draw = nn.Sequential(*blocks, nn.LayerNorm(width), nn.Linear(width, pixels))

    def forward(self, encoded: Tensor, order: Tensor) -> Tensor:
        """Pixels for the class token and then for every patch, in `order`."""
        known = self.embed(encoded)
        blanks = self.blank.expand(len(order), 1 + order.shape[1] - known.shape[1], -1)
        positions = F.pad(F.embedding(order, self.position), (0, 0, 1, 0))
        return self.draw(torch.cat([known, blanks], dim=1) + positions)


def _pick(tokens: Tensor, positions: Tensor) -> Tensor:
    return tokens.gather(1, positions[:, :, None].expand(-1, -1, tokens.shape[2]))
