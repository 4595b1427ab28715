import json
from pathlib import Path

import msgspec
import pytest

from wsiprof.bench import result as bench
from wsiprof.bench.result_file import save_bench
from wsiprof.cli.compare import run_compare
from wsiprof.events import EmbeddingsSaved

from scripted import Script


@pytest.fixture
def session():
    """Saves a run whose batches of 64 take 20 ms in the model, after a wait."""

    def save(path, wait_ms=0, batches=40, status="complete", embeddings=(), on=None, **script):
        played = Script(planned=40, **script).on(**on or {}).batches(batches, wait_ms)
        for file in embeddings:
            played.add(EmbeddingsSaved, slide=0, path=str(file), tiles=1)
        Path(path).parent.mkdir(exist_ok=True)
        return played.end(status).save(Path(path))

    return save


def _rung(rates):
    passes = [
        bench.Pass(
            **{"seconds": 1000 / rate, "tiles_per_second": rate, "first_batch_seconds": 0.1},
            **{"loop_fractions": {"forward": 0.9, "other": 0.1}, "cause": "model"},
            **{"minor_faults": 0, "major_faults": 0, "pressure": {}},
        )
        for rate in rates
    ]
    return bench.Rung(
        samples=passes,
        **{"median_seconds": 1, "best_seconds": 1, "worst_seconds": 1},
        tiles_per_second=sorted(rates)[len(rates) // 2],
        batch_latency=None,
        peak_gpu_bytes=None,
    )


@pytest.fixture
def bench_result():
    """Saves a result with a ladder for each model, given its rate from the slide."""

    def save(path, passes=3, status="complete", **rates):
        run = Script(planned=40).timeline().run
        ladders = []
        for model, rate in rates.items():
            samples = [rate * factor for factor in (1, 0.995, 1.005)[:passes]]
            rungs = {"wsi": _rung(samples), "read-only": _rung([9e4] * passes)}
            ladders.append(
                bench.Ladder(
                    engine=msgspec.structs.replace(run.engine, model=model),
                    rungs={"read-only": _rung(samples)} if model == "none" else rungs,
                    **{"tiles": 1000, "load_seconds": 1, "limited_by": "model", "explanation": ""},
                )
            )
        result = bench.BenchResult(
            **{"format": bench.FORMAT, "version": bench.VERSION, "status": status, "note": None},
            **{"labels": [], "warmup": 1, "repeat": passes, "cache_policy": "warm", "decode": []},
            run=msgspec.structs.replace(run, engine=None),
            ladders=ladders,
        )
        save_bench(result, Path(path))
        return Path(path)

    return save


@pytest.fixture
def compare_files(capsys):
    """The exit code, and what was printed."""

    def run(*paths, as_json=False, tui=False, gate=None):
        options = {"as_json": as_json, "tui": tui, "fail_if_slower": gate, "theme": None}
        return run_compare([Path(path) for path in paths], **options), capsys.readouterr()

    return run


@pytest.fixture
def document(compare_files):
    return lambda *paths: json.loads(compare_files(*paths, as_json=True)[1].out)
