"""Gives the GPU's decoders damaged JPEG and JPEG 2000 streams, and checks what they make of them.

A stream must be left to the CPU, or get the pixels that the CPU's decoder gives. On the host the
kernels are built with AddressSanitizer and UndefinedBehaviorSanitizer, which end the run at the
first bad access. On a GPU, run this under NVIDIA's own checker:

    PYTORCH_NO_CUDA_MEMORY_CACHING=1 compute-sanitizer python fuzz/kernels.py --device cuda
"""

import argparse
import os
import re
import subprocess
import sys
import time
from collections import Counter
from pathlib import Path

import imagecodecs
import numpy as np

from wsiprof.engine.slides.jpeg import JpegDecoder

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "tests" / "helpers"))
SANITIZERS = ["-fsanitize=address,undefined", "-fno-sanitize-recover=all", "-g"]
STREAMS = 64


def restart_under_sanitizer() -> None:
    """Its library must be the first that a process loads, for it to see every allocation."""
    asked = (["c++", f"-print-file-name={name}"] for name in ("libasan.so", "libstdc++.so"))
    libraries = " ".join(subprocess.check_output(each, text=True).strip() for each in asked)
    added = {"LD_PRELOAD": libraries, "ASAN_OPTIONS": "detect_leaks=0:allocator_may_return_null=1"}
    os.execve(sys.executable, [sys.executable, *sys.argv], os.environ | added)


def sound_stream(random: np.random.Generator, size: tuple[int, int]) -> bytes:
    from codestreams import encode, picture, subsampled_jpeg2000

    def pick(*choices):
        return choices[random.integers(len(choices))]

    pixels = picture(size, random.integers(1 << 30))
    if pick(True, False):
        options = {"quality": pick(20, 75, 98), "subsampling": pick(0, 1, 2)}
        return encode(pixels, "JPEG", restart_marker_blocks=pick(0, 0, 1, 5), **options)
    options = {"num_resolutions": pick(1, 2, 3), "irreversible": pick(True, False)}
    options |= {"codeblock_size": pick((64, 64), (4, 4), (32, 8))}
    options |= {"quality_layers": pick([0], [10], [20, 8, 2]), "plt": pick(True, False)}
    if not pick(*range(4)):
        return subsampled_jpeg2000(pixels, pick((2, 1), (2, 2)), **options | {"plt": False})
    options |= {"progression": pick("LRCP", "RLCP", "RPCL", "PCRL", "CPRL"), "mct": pick(0, 1)}
    return encode(pixels, "JPEG2000", precinct_size=pick(None, (32, 32)), **options)


def on_cpu(stream: bytes, size: tuple[int, int]) -> np.ndarray | None:
    try:
        if stream.startswith(b"\xff\xd8"):
            out = np.empty((*size[::-1], 3), np.uint8)
            return JpegDecoder(None, True).decode(memoryview(stream), out)
        return imagecodecs.jpeg2k_decode(stream)
    except (ValueError, RuntimeError):
        return None


def may_differ(stream: bytes, sound: bytes) -> bool:
    """The kernels add a carry sooner than OpenJPEG, which shows only in damaged data.

    JPEG 2000 has no check on its coded bytes, so both then give garbage, but not the same garbage.
    """
    return sound[1] != 0xD8 and stream != sound and bool(re.search(rb"\xff[\x80-\x8f]", stream))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--seconds", type=float, default=60)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--device", choices=("cpu", "cuda"), default="cpu")
    args = parser.parse_args()
    if args.device == "cpu" and "libasan" not in os.environ.get("LD_PRELOAD", ""):
        restart_under_sanitizer()
    os.environ.pop("LD_PRELOAD", None)  # The compiler is not to be checked.
    import host_kernels

    from codestreams import damaged, decode

    host_kernels.FLAGS += SANITIZERS
    random, counts = np.random.default_rng(args.seed), Counter()
    deadline = time.monotonic() + args.seconds
    while time.monotonic() < deadline:
        size = tuple(random.integers(8, 100, 2).tolist())
        streams = [sound := sound_stream(random, size)]
        for _ in range(STREAMS):
            # Half of the damage is to the headers, where a few bytes mean the most.
            end = random.choice([len(sound), min(len(sound), 700 if sound[1] == 0xD8 else 160)])
            stream = damaged(sound[:end], random, 2) + sound[end:]
            streams.append(damaged(stream + b"\0", random, 2) if random.random() < 0.2 else stream)
        for stream, found in zip(streams, decode(streams, size, args.device), strict=True):
            counts["left to the CPU" if found is None else "decoded"] += 1
            if found is None:
                continue
            expected = on_cpu(stream, size)
            if expected is not None and np.abs(found.astype(int) - expected).max() <= 1:
                continue
            if expected is not None and may_differ(stream, sound):
                counts["of them to other garbage"] += 1
            else:
                counts["WRONG"] += 1
                Path(name := f"fuzz-{args.seed}-{counts['WRONG']}.bin").write_bytes(stream)
                problem = "fails on the CPU" if expected is None else "gets other pixels there"
                print(f"{name}, of {size[0]} x {size[1]} px, {problem}")
    print(", ".join(f"{count:,} {name}" for name, count in counts.items()))
    return int(counts["WRONG"] > 0)


if __name__ == "__main__":
    sys.exit(main())
