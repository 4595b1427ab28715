"""`wsiprof run --apply` on real scripts, each against the same script with nothing applied."""

import json
import subprocess
import sys
import venv
from pathlib import Path

import pytest

import wsiprof
from wsiprof.record.script.changes import check_changes
from wsiprof.system.cgroup import usable_cores

from support import needs_gpu, run_cli
from watched_scripts import PRELUDE

CONFINE = "import os, wsiprof.hooks.changes.confinement as c; c.confine(print), os._exit(0)"


@pytest.fixture(scope="module")
def _can_confine():
    if subprocess.run([sys.executable, "-c", CONFINE], capture_output=True).stderr.endswith(
        b"refused\n"
    ):
        pytest.skip("seccomp is refused here")


needs_seccomp = pytest.mark.usefixtures("_can_confine")

DATASETS = """
import hashlib, json, logging, random, subprocess, tempfile
from pathlib import Path
import numpy as np

def worker(): return getattr(torch.utils.data.get_worker_info(), "id", -1)

def digest(dataset, **options):
    torch.manual_seed(0), random.seed(0), np.random.seed(0)
    loader, seen, workers = DataLoader(dataset, 4, **options), hashlib.sha256(), set()
    for values, ids in loader:
        seen.update(values.numpy().tobytes()), workers.update(ids.tolist())
    after = [torch.rand(1).item(), random.random(), np.random.rand(), loader.num_workers]
    return {"results": [seen.hexdigest(), *after], "workers": len(workers - {-1})}

class Items(torch.utils.data.Dataset):
    def __init__(self, make): self.make, self.count = make, 0
    def __len__(self): return 24
    def __getitem__(self, index): return self.make(self, index), worker()

class Stream(torch.utils.data.IterableDataset):
    def __iter__(self): return ((torch.tensor([n]), min(0, worker())) for n in range(24))

def count(self, _):
    self.count += 1
    return torch.tensor([self.count // 10])

class Logged(Items):
    seen = []
def note(_, index): return Logged.seen.append(index) or torch.tensor([0])
def fill(_, index):
    filled[index] = 1
    return torch.tensor([0])
def append(_, index):
    with open(f"{os.getppid() if worker() >= 0 else os.getpid()}.log", "a") as file: file.write("x")
    return torch.tensor([os.path.getsize(file.name)])
def ask(_, index): return torch.tensor([echo.stdin.write(bytes([index])) * echo.stdout.read(1)[0]])
def cached(_, index):
    os.path.exists(path := f"{folder}/{index}.pt") or torch.save(torch.tensor([index]), path)
    return torch.load(path)
def add_one(_, index):
    mapped[index] += 1
    return torch.tensor([mapped[index]])
class Unpicklable(torch.Tensor):
    def __reduce_ex__(self, _): raise TypeError

tiles, table = Tiles(sys.argv[1], 24), open(__file__, "r+b", 0)
generator, filled, log = np.random.default_rng(0), np.zeros(24), open("qc.csv", "w")
echo = subprocess.Popen(["cat"], 0, stdin=-1, stdout=-1)
fitted, other, rows, folder = {}, {}, [{} for _ in range(1000)], tempfile.mkdtemp(dir=".")
mapped, paths = np.memmap(f"{folder}/m", mode="w+", shape=24), [Path("a") / "b" for _ in range(24)]
tiles[0]
lazy = Tiles(sys.argv[1], 24)
logging.basicConfig(filename="job.log"), table.read(2)
torch.set_num_threads(2)
print(json.dumps({
    "plain": digest(Items(lambda _, n: tiles[n]["image"])),
    "shuffled": digest(Items(lambda _, n: tiles[n]["image"]), shuffle=True),
    "opened on first use": digest(Items(lambda _, n: lazy[n]["image"])),
    "torch's random": digest(Items(lambda _, n: (torch.rand(1) < 1e-9) + n)),
    "Python's random": digest(Items(lambda _, n: torch.tensor([random.random()]))),
    "own generator": digest(Items(lambda _, n: torch.tensor([generator.random() < 1e-9]))),
    "stateful": digest(Items(count)),
    "shared file": digest(Items(lambda _, n: torch.tensor([table.seek(2 * n), *table.read(2)]))),
    "iterable": digest(Stream()),
    "a class's list": digest(Logged(note)),
    "fitted once": digest(Items(lambda _, n: torch.tensor([fitted.setdefault("to", n)]))),
    "fitted in a worker": digest(
        Items(lambda _, n: torch.tensor([other.setdefault("to", n)])), num_workers=1
    ),
    "a cache of files": digest(Items(cached)),
    "a mapped file": digest(Items(add_one)),
    "a far row": digest(Items(lambda _, n: torch.tensor([rows[999 - n].setdefault("seen", 1)]))),
    "paths": digest(Items(lambda _, n: torch.tensor([len(str(paths[n]))]))),
    "logged": digest(Items(lambda _, n: logging.warning(n) or torch.tensor([n]))),
    "an array": digest(Items(fill)),
    "an open log": digest(Items(lambda _, n: torch.tensor([log.write("x")]))),
    "a log that it opens": digest(Items(append)),
    "a pipe": digest(Items(ask)),
    "a mean": digest(Items(lambda _, n: torch.ones(9).nanmean())),
    "unpicklable": digest(Items(lambda _, n: torch.ones(1).as_subclass(Unpicklable))),
}))
assert sys.argv[2:] or lazy.slide.dimensions
"""


def apply(code, *changes, arguments=(), out="s.json", python=sys.executable, prelude=PRELUDE):
    Path("job.py").write_text(prelude + code)
    flags = [word for change in changes for word in ("--apply", change)]
    done = run_cli("run", "--out", out, *flags, "--", python, "job.py", *arguments)
    assert done.returncode == 0, done.stderr
    return wsiprof.load(out).summary, done


def values_of(summary):
    return {each["setting"]: each["value"] for each in summary["applied"]}


def reasons_for(setting, summary):
    return " ".join(each["reason"] for each in summary["declined"] if each["setting"] == setting)


@pytest.mark.skipif(usable_cores() < 2, reason="needs two cores")
@needs_seccomp
def test_safe_adds_workers_only_where_no_result_can_change_and_compare_shows_it(slide):
    plain, before = apply(DATASETS, arguments=[slide], out="before.json")
    summary, after = apply(DATASETS, "safe", arguments=[slide], out="after.json")
    before, changed = json.loads(before.stdout), json.loads(after.stdout)
    assert plain["applied"] == plain["declined"] == []
    assert [each["results"] for each in changed.values()] == [e["results"] for e in before.values()]
    more = [name for name, each in changed.items() if each["workers"] > before[name]["workers"]]
    assert more == ["plain", "paths", "logged"]
    assert values_of(summary)["reader"] == "blocks" and "autocast" not in values_of(summary)
    for reason in ("random numbers", "state of its own", "position", "iterable", "first use"):
        assert reason in reasons_for("num_workers", summary)
    assert "reader=blocks" in after.stderr
    assert (
        "reader: not asked for → blocks" in run_cli("compare", "before.json", "after.json").stdout
    )


LATE = """
import json, random
import numpy as np
torch.cuda.is_initialized = lambda: True  # So that `safe` gives each core a worker.
class Items(torch.utils.data.Dataset):
    def __init__(self, rare): self.rare, self.scale, self.own = rare, 1, np.random.default_rng(0)
    counts, slide = np.zeros(1), None
    def __len__(self): return 16
    def __getitem__(self, n):
        return self.scale * float(self.rare(self) if n in (9, 13) else n / (n - 5)) + self.counts[0]
def bump(self):
    self.scale += 1
    return 0
def reopen(self):
    self.slide = openslide.OpenSlide(sys.argv[1])
    return 0
def tally(self):
    self.counts += 1
    return 0
def values(rare, scale_at=None, **options):
    torch.manual_seed(0), random.seed(0), np.random.seed(0)
    dataset, seen = Items(rare), []
    batches = iter(loader := DataLoader(dataset, **{"batch_size": 2, **options}))
    for number in range(len(loader)):
        try: seen += [next(batches), torch.rand(1).item(), random.random()]
        except ZeroDivisionError: seen.append(None)
        if number == scale_at: dataset.scale = 3
    seen.append(dataset.slide and dataset.slide.dimensions)
    return [each.tolist() if torch.is_tensor(each) else each for each in (*seen, *batches)]
class Buckets(list):
    def __iter__(self): return iter(random.sample(self[:], len(self)))
buckets = {"batch_sampler": Buckets([n, n + 8] for n in range(8)), "batch_size": 1}
order = torch.utils.data.RandomSampler(range(16), generator=torch.Generator().manual_seed(3))
print(json.dumps([
    values(lambda _: torch.rand(1)),
    values(lambda _: random.random(), batch_size=None),
    values(lambda _: np.random.rand(), num_workers=1),
    values(lambda self: self.own.random(), num_workers=1),
    values(lambda _: torch.rand(1), num_workers=1, sampler=order),
    values(lambda _: 0, num_workers=1, **buckets),
    values(bump),
    values(lambda _: 0, scale_at=3),
    values(reopen),
    values(bump, num_workers=1),
    values(tally, num_workers=1),
    values(lambda _: torch.rand(1), scale_at=1, num_workers=1),
]))
"""


@pytest.mark.skipif(usable_cores() < 2, reason="needs two cores")
@needs_seccomp
def test_the_jobs_own_loader_takes_over_at_an_item_that_the_trial_could_not_foresee(slide):
    Path("plain.py").write_text(PRELUDE + LATE)
    plain = subprocess.check_output([sys.executable, "plain.py", slide], text=True)
    summary, done = apply(LATE, "safe", arguments=[slide])
    assert json.loads(done.stdout) == json.loads(plain)
    for reason in ("drew random numbers", "changed a state of its own", "loop changed its dataset"):
        assert reason in reasons_for("num_workers", summary)


HAZARDS = {
    "images = images.to(device, dtype=half).cuda(0).sum(1, True)": None,
    "images = images.to(device, non_blocking=True)": "copies without waiting",
    "images = images.to(pick(0), half, True)": "copies without waiting",
    "with torch.cuda.graph(graph): pass": "CUDA graph",
    "model = torch.cuda.make_graphed_callables(model, inputs)": "CUDA graph",
}


@pytest.mark.parametrize("place", ["job.py", "helper.py"])
@pytest.mark.parametrize(("line", "hazard"), HAZARDS.items())
def test_pinning_is_declined_for_code_that_it_could_upset(place, line, hazard):
    job = "import helper, wsiprof.hooks.changes.own_code as c\nprint(c.pinning_hazard())\n"
    Path("job.py").write_text(job), Path("helper.py").touch()
    with Path(place).open("a") as file:
        file.write(f"def step():\n    {line}\n")
    said = subprocess.check_output([sys.executable, "job.py"], text=True)
    assert said.startswith(place) and hazard in said if hazard else said == "None\n"


@needs_seccomp
def test_a_script_that_had_no_workers_may_keep_its_batches_and_read_beside_the_trial():
    code = """
import resource, threading
resource.setrlimit(resource.RLIMIT_NOFILE, (100, 100))
class Numbers(torch.utils.data.Dataset):
    def __len__(self): return 150
    def __getitem__(self, index): return time.sleep(0.05 * (index < 2)) or torch.tensor(index)
def copy(source, parts):
    while part := source.read(8): parts.append(part), time.sleep(0.002)
copier = threading.Thread(target=copy, args=[open(__file__, "rb", 0), parts := []])
copier.start()
kept = [*DataLoader(Numbers())]
copier.join()
print(sum(kept).item(), b"".join(parts) == open(__file__, "rb").read())
"""
    summary, done = apply(code, "num_workers=2")
    assert (done.stdout, values_of(summary)) == ("11175 True\n", {"num_workers": "2"})


@needs_seccomp
def test_what_is_asked_for_is_done_unless_it_would_spoil_the_job(slide):
    changes = "num_workers=3", "prefetch_factor=1", "openslide_cache=64M", "pin_memory=true"
    summary, done = apply(DATASETS, *changes, "autocast=bf16", arguments=[slide, "unopened"])
    workers = {name: each["workers"] for name, each in json.loads(done.stdout).items()}
    assert workers["plain"] == workers["Python's random"] == workers["opened on first use"] == 3
    assert workers["fitted in a worker"] == 1
    assert not any(
        map(
            workers.get,
            ("shared file", "iterable", "stateful", "an open log", "a pipe", "fitted once"),
        )
    )
    expected = {"num_workers": "3", "prefetch_factor": "1", "openslide_cache": "64MiB"}
    assert values_of(summary) == expected
    [workers] = (each for each in summary["applied"] if each["setting"] == "num_workers")
    assert "results may change" in workers["note"]
    assert "repeat the whole" in reasons_for("num_workers", summary)
    assert "nothing on its current GPU" in reasons_for("pin_memory", summary)
    assert reasons_for("autocast", summary) == "no torch model was called"


AUTOCAST = """
device = sys.argv[2]
model, exact = Encoder().eval().to(device), Encoder().eval().to(device)
exact.register_forward_hook(lambda *_: None)
class Brittle(Encoder):
    def forward(self, images):
        features = super().forward(images)
        assert features.dtype == torch.float32
        return features
class Overflowing(Encoder):
    def forward(self, images):
        features = super().forward(images)
        return features / (len(images) > 1 or features.dtype == torch.float32)
model(torch.zeros(1, 3, 64, 64, device=device))
for batch in DataLoader(Tiles(sys.argv[1], 16), 8, num_workers=1):
    images = batch["image"].to(device)
    ours, theirs = model(images), exact(images)
    cosine = torch.nn.functional.cosine_similarity(ours, theirs).min().item()
    print(ours.dtype, torch.equal(ours, theirs), batch["image"].is_pinned(), cosine)
overflowing = Overflowing().eval().to(device)
print([overflowing(each).isfinite().all().item() for each in (images, images[:1])][1], end=" ")
print(torch.equal(Brittle().eval().to(device)(images), theirs))
"""


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=needs_gpu)])
def test_autocast_keeps_types_says_its_error_and_gives_way_if_the_model_fails(slide, device):
    half = {"cpu": "bf16", "cuda": "fp16"}[device]
    summary, done = apply(
        AUTOCAST, f"autocast={half}", "pin_memory=true", arguments=[slide, device]
    )
    first, second, brittle = (line.split() for line in done.stdout.splitlines())
    assert first[:3] == second[:3] == ["torch.float32", "False", str(device == "cuda")]
    [autocast] = (each for each in summary["applied"] if each["setting"] == "autocast")
    assert 0.99 < autocast["least_cosine"] <= float(first[3]) + 1e-6
    assert brittle == ["True", "True"] and "run again in fp32" in reasons_for("autocast", summary)
    assert "has hooks" in reasons_for("autocast", summary)
    assert "switched off: AssertionError" in reasons_for("autocast", summary)


def test_the_reader_says_so_where_wsiprof_is_not_installed(slide, tmp_path):
    venv.create(tmp_path / "lab")
    libraries = Path(sys.modules["openslide"].__file__).parents[1]
    code = f"""
import sys
sys.path.append({str(libraries)!r})
import openslide
print(openslide.OpenSlide(sys.argv[1]).read_region((0, 0), 0, (8, 8)).size)
"""
    python = tmp_path / "lab" / "bin" / "python"
    summary, done = apply(code, "reader=blocks", arguments=[slide], python=python, prelude="")
    assert (done.stdout, summary["applied"]) == ("(8, 8)\n", [])
    assert "wsiprof is not installed in the job's environment" in reasons_for("reader", summary)


@pytest.mark.parametrize(
    "word", ["", "fast", "num_workers", "num_workers=-1", "reader=cucim", "openslide_cache=1.2.3"]
)
def test_a_bad_change_is_refused_before_the_command_starts(word):
    with pytest.raises(wsiprof.InputError):
        check_changes([word])


def test_a_refusal_is_one_line_and_starts_nothing():
    done = run_cli("run", "--apply", "autocast=fp8", "--", "touch", "started")
    assert (done.returncode, [*Path().glob("[!.]*")]) == (2, [])
    assert (
        done.stderr == "wsiprof: cannot --apply autocast=fp8; after autocast= give fp16 or bf16\n"
    )
