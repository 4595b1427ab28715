"""Small real scripts under `wsiprof run`."""

import sys
from pathlib import Path

import wsiprof

from support import run_cli

PRELUDE = """
import gc, os, sys, time
gc.disable()  # It would take a third of the time that these imports do, and of the exit.
import openslide, torch
from torch.utils.data import DataLoader
gc.freeze(), gc.enable()

def read(slide, index):
    tile = slide.read_region((index % 16 * 64, index // 16 * 64), 0, (64, 64)).convert("RGB")
    pixels = torch.frombuffer(bytearray(tile.tobytes()), dtype=torch.uint8)
    return pixels.view(64, 64, 3).permute(2, 0, 1) / 255

class Tiles(torch.utils.data.Dataset):
    def __init__(self, path, count):
        self.path, self.count, self.slide = path, count, None
    def __len__(self):
        return self.count
    def __getitem__(self, index):
        self.slide = self.slide or openslide.OpenSlide(self.path)
        return {"image": read(self.slide, index), "index": index}

class Encoder(torch.nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.stem, self.head = torch.nn.Conv2d(3, 4, 8, 8), torch.nn.Linear(4, 2)
    def forward_features(self, images):
        features = self.stem(images).mean((2, 3))
        time.sleep(0.02)
        return self.head(features)
    def forward(self, images):
        return self.head(self.stem(images).mean((2, 3)))

torch.set_grad_enabled(False)
"""


def watch(code, *arguments, launcher=(), returncode=0):
    Path("job.py").write_text(PRELUDE + code)
    done = run_cli("run", "--out", "s.json", "--", sys.executable, *launcher, "job.py", *arguments)
    assert done.returncode == returncode, done.stderr
    summary = wsiprof.load("s.json").summary
    assert summary["notices"] == []
    return summary, done
