"""Times a training step of a preset's backbone in torch, with the official Mamba-3 module as its mixer.

    python benchmarks/official_step.py mamba_ssm-2.3.2.post1

`train_step.py --official` runs this, and compares. As in our step, the weights are float32, and the products and the
residual stream bfloat16. Everything but the scan's kernels, the embedding and the fused AdamW is under `torch.compile`.
Unlike our step, it neither separates documents nor clips the gradient.
"""

import argparse
import functools
import importlib
import json
import statistics
import sys
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))  # So that it runs from a bare checkout.

import torch
from torch import nn
from torch.nn import functional

from benchmarks import model_flags, official

DEVICE = "cuda"
WARM_UP, STEPS, ROUNDS = 3, 20, 3
BFLOAT16_OPERANDS = ("Q", "K", "V", "Z", "Trap", "Angles")

compiled = torch.compile(dynamic=False, fullgraph=True)


def parse_arguments():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("source", type=Path, metavar="DIR", help="the unpacked source distribution of mamba-ssm")
    model_flags.add(parser)
    parser.add_argument("--batch", type=int, default=16, help="rows per step")
    parser.add_argument("--autotune", action="store_true", help="tune the official kernels here, which takes minutes")
    return parser.parse_args()


class Norm(nn.RMSNorm):
    def forward(self, x):
        return super().forward(x.float()).to(x.dtype)


class Recorder:
    """Takes the scan's place in the official module, whose work up to there then compiles as one program."""

    operands = None

    def __call__(self, **operands):
        self.operands = operands
        return operands["V"]

    def take(self):
        """The operands, with the casts and copies that the scan would otherwise make one by one."""
        operands, self.operands = self.operands, None
        operands = {**operands, **{name: operands[name].bfloat16() for name in BFLOAT16_OPERANDS}}
        return {name: value.contiguous() if torch.is_tensor(value) else value for name, value in operands.items()}


class Block(nn.Module):
    """It returns the MLP's output beside the residual stream, so that their sum fuses with the next norm."""

    def __init__(self, config, module, scan):
        super().__init__()
        self.scan, self.recorder = scan, module.mamba3_siso_combined
        self.mixer_norm, self.mlp_norm = Norm(config.width, eps=1e-5), Norm(config.width, eps=1e-5)
        self.mixer = module.Mamba3(config.width, config.state_size, config.expand, config.head_size)
        self.up = nn.Linear(config.width, 2 * config.mlp_width, bias=False)
        self.down = nn.Linear(config.mlp_width, config.width, bias=False)

    def forward(self, x, update):
        x, operands = self.before_scan(x, update)
        return self.after_scan(x, self.scan(**operands))

    @compiled
    def before_scan(self, x, update):
        x = x + update
        self.mixer(self.mixer_norm(x))  # The compiler drops its out-projection, which nothing reads.
        return x, self.recorder.take()

    @compiled
    def after_scan(self, x, y):
        x = x + self.mixer.out_proj(y.flatten(2))
        value, gate = self.up(self.mlp_norm(x)).chunk(2, dim=-1)
        return x, self.down(value * functional.silu(gate))


class Model(nn.Module):
    """Three programs are compiled, however many the layers: before a scan, after it, and the loss."""

    def __init__(self, config, scan):
        super().__init__()
        module = importlib.import_module("mamba_ssm.modules.mamba3")
        module.mamba3_siso_combined, module.RMSNormGated = Recorder(), Norm
        self.embedding = nn.Embedding(config.vocab_size, config.width)
        self.blocks = nn.ModuleList(Block(config, module, scan) for _ in range(config.layers))
        self.norm, self.head = Norm(config.width, eps=1e-5), nn.Linear(config.width, config.vocab_size, bias=False)

    def forward(self, tokens):
        x = self.embedding(tokens[:, :-1]).bfloat16()
        update = torch.zeros_like(x, requires_grad=True)  # Without a gradient, the first block would compile apart.
        for block in self.blocks:
            x, update = block(x, update)
        return self.loss(x, update, tokens[:, 1:].flatten())

    @compiled
    def loss(self, x, update, targets):
        return functional.cross_entropy(self.head(self.norm(x + update)).flatten(0, 1).float(), targets)


def train(model, optimizer, tokens, steps):
    """Returns the seconds per step, and the last loss."""
    began = time.perf_counter()
    for _ in range(steps):
        with torch.autocast(DEVICE, torch.bfloat16):
            loss = model(tokens)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    loss = loss.item()  # Waits for the GPU.
    return (time.perf_counter() - began) / steps, loss


def main():
    arguments = parse_arguments()
    if not torch.cuda.is_available():
        sys.exit("the official step needs an NVIDIA GPU, and torch finds none")
    config = model_flags.config(arguments)
    torch.manual_seed(0)
    scan = official.load(arguments.source, autotune=arguments.autotune)
    with torch.device(DEVICE):
        model = Model(config.model, scan)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4, fused=True)
    zipf = 1 / torch.arange(1, config.model.vocab_size + 1)
    tokens = torch.multinomial(zipf.expand(arguments.batch, -1), config.length + 1, replacement=True).to(DEVICE)
    run = functools.partial(train, model, optimizer, tokens)

    warm_up, first_loss = run(WARM_UP)
    torch.cuda.reset_peak_memory_stats()  # Tuning's buffers do not count.
    rounds, losses = zip(*(run(STEPS) for _ in range(ROUNDS)), strict=True)
    if not losses[-1] < first_loss:
        sys.exit(f"the official step is broken: its loss went from {first_loss} to {losses[-1]}")
    result = {
        "official": True,
        "device": torch.cuda.get_device_name(),
        "torch": torch.__version__,
        "parameters": sum(weight.numel() for weight in model.parameters()),
        "tokens_per_step": arguments.batch * config.length,
        "step_ms": round(1e3 * statistics.median(rounds), 2),
        "rounds_ms": [round(1e3 * seconds, 2) for seconds in rounds],
        "tokens_per_s": round(arguments.batch * config.length / statistics.median(rounds)),
        "peak_memory_gib": round(torch.cuda.max_memory_allocated() / 2**30, 2),
        "compile_s": round(warm_up * WARM_UP, 1),
    }
    print(json.dumps(result))


if __name__ == "__main__":
    main()
