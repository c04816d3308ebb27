"""The built-in workloads, on random data. Each comes in three sizes."""

import itertools
from collections.abc import Callable

import torch
from torch import nn
from torch.nn import functional

from ..base.strategies import Workload
from ..base.text import GIB


def size_for(device: torch.device) -> str:
    return "medium" if device.type == "cuda" and torch.cuda.mem_get_info(device)[0] >= 10 * GIB else "small"


class Gpt(nn.Module):
    def __init__(self, layers: int, width: int, words: int) -> None:
        super().__init__()
        self.embedding = nn.Embedding(words, width)
        self.layers = nn.Sequential(
            *(
                nn.TransformerEncoderLayer(width, width // 64, 4 * width, batch_first=True, norm_first=True)
                for _ in range(layers)
            )
        )
        self.output = nn.Linear(width, words, bias=False)
        self.output.weight = self.embedding.weight

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        logits: torch.Tensor = self.output(self.layers(self.embedding(tokens)))
        return logits


def gpt(device: torch.device, batch_size: int | None, size: str) -> Workload:
    layers, width, words, length, batch = {
        "small": (6, 384, 8192, 64, 4),
        "medium": (8, 1024, 50257, 512, 8),
        "full": (24, 1024, 50257, 512, 8),
    }[size]
    with device:
        model = Gpt(layers, width, words)

    def loss() -> torch.Tensor:
        tokens = torch.randint(words, (batch_size or batch, length), device=device)
        with torch.autocast(device.type, torch.bfloat16, enabled=device.type == "cuda"):
            return functional.cross_entropy(model(tokens).flatten(0, 1), tokens.flatten())

    return Workload(model, torch.optim.AdamW(model.parameters(), lr=1e-4), loss)


class Vae(nn.Module):
    def __init__(self, side: int, hidden: int) -> None:
        super().__init__()
        channels = [3, 64, 128, 256, 384]
        grid = (channels[-1], side // 16, side // 16)
        flat, latent = grid[0] * grid[1] * grid[2], hidden // 4
        pairs = list(itertools.pairwise(channels))
        down = [layer for a, b in pairs for layer in (nn.Conv2d(a, b, 4, 2, 1), nn.ReLU())]
        up = [layer for a, b in reversed(pairs) for layer in (nn.ReLU(), nn.ConvTranspose2d(b, a, 4, 2, 1))]
        self.encoder = nn.Sequential(
            *down, nn.Flatten(), nn.Linear(flat, hidden), nn.ReLU(), nn.Linear(hidden, 2 * latent)
        )
        self.decoder = nn.Sequential(
            nn.Linear(latent, hidden), nn.ReLU(), nn.Linear(hidden, flat), nn.Unflatten(1, grid), *up
        )

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        mean, log_variance = self.encoder(images).chunk(2, dim=1)
        rebuilt = self.decoder(mean + torch.randn_like(mean) * (log_variance / 2).exp())
        divergence: torch.Tensor = (mean**2 + log_variance.exp() - log_variance - 1).mean() / 2
        return functional.mse_loss(rebuilt.sigmoid(), images) + divergence


def vae(device: torch.device, batch_size: int | None, size: str) -> Workload:
    side, hidden, batch = {"small": (64, 1024, 8), "medium": (128, 2048, 128), "full": (128, 3328, 512)}[size]
    with device:
        model = Vae(side, hidden)
    return Workload(
        model,
        torch.optim.Adam(model.parameters(), lr=1e-4),
        lambda: model(torch.rand(batch_size or batch, 3, side, side, device=device)),
    )


def mlp(device: torch.device, batch_size: int | None, size: str) -> Workload:
    width, batch = {"small": (2048, 64), "medium": (6144, 1024), "full": (10240, 1024)}[size]
    model = nn.Sequential(*(nn.Linear(width, width, device=device) for _ in range(4)))
    return Workload(
        model,
        torch.optim.AdamW(model.parameters(), lr=1e-4),
        lambda: model(torch.randn(batch_size or batch, width, device=device)).square().mean(),
    )


BUILT_IN: dict[str, Callable[[torch.device, int | None, str], Workload]] = {"gpt": gpt, "vae": vae, "mlp": mlp}
