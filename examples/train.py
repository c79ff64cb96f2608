"""Train a small transformer on the bytes of a text. It is plain PyTorch, and knows no Ebbtide.

ebbtide run --memory 1GiB examples/train.py
"""

import argparse
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import nn
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--text", type=Path, default=Path(__file__).with_name("opticks.txt"))
parser.add_argument("--output", type=Path, default=Path("model.pt"))
parser.add_argument("--width", type=int, default=768)
parser.add_argument("--depth", type=int, default=10)
parser.add_argument("--length", type=int, default=128)
parser.add_argument("--steps", type=int, default=10)
parser.add_argument("--lr", type=float, default=1e-4)
options = parser.parse_args()


class Transformer(nn.Module):
    def __init__(self, width: int, depth: int, length: int) -> None:
        super().__init__()
        self.bytes, self.places = nn.Embedding(256, width), nn.Embedding(length, width)
        self.layers = nn.ModuleList(
            nn.TransformerEncoderLayer(width, 4, 4 * width, batch_first=True, norm_first=True)
            for _ in range(depth)
        )
        self.head = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 256))

    def forward(self, text: torch.Tensor) -> torch.Tensor:
        length = text.shape[1]
        mask = nn.Transformer.generate_square_subsequent_mask(length, text.device)
        x = self.bytes(text) + self.places(torch.arange(length, device=text.device))
        for layer in self.layers:
            x = layer(x, mask, is_causal=True)
        return self.head(x)


torch.manual_seed(0)
device = "cuda" if torch.cuda.is_available() else "cpu"
windows = torch.tensor(list(options.text.read_bytes())).unfold(0, options.length + 1, 1)
model = Transformer(options.width, options.depth, options.length).to(device)
average = AveragedModel(model, multi_avg_fn=get_ema_multi_avg_fn(0.9))
optimizer = torch.optim.AdamW(model.parameters(), lr=options.lr)

for step in range(options.steps):
    batch = windows[torch.randint(len(windows), (2,))].to(device)
    loss = F.cross_entropy(model(batch[:, :-1]).flatten(0, 1), batch[:, 1:].flatten())
    loss.backward()
    nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    optimizer.zero_grad()
    average.update_parameters(model)
    print(f"step {step + 1}: loss {loss.item():.4f}", flush=True)

torch.save({"model": model.state_dict(), "average": average.module.state_dict()}, options.output)
