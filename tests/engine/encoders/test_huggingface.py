"""Models from a hub: one on the loopback interface, and facebook/dinov2-small from the real one."""

import hashlib
import json
import os
import socket
import subprocess
import sys
import threading
from dataclasses import replace
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import huggingface_hub
import pytest
import timm
import torch
from safetensors.torch import load_file, save_file

from wsiprof import InputError
from wsiprof.engine.encoders import huggingface, preset_models
from wsiprof.engine.encoders.load import load_encoder
from wsiprof.presets import PRESETS
from wsiprof.settings import Settings

COMMIT = "c" * 40
TILES = torch.randn(2, 3, 224, 224, generator=torch.Generator().manual_seed(0))
SMALL = {"depth": 2, "embed_dim": 48, "num_heads": 2}
FILES = {
    "conch-v1.5": "MahmoodLab/conchv1_5/pytorch_model_vision.bin",
    "gpfm": "majiabo/GPFM/GPFM.pth",
    "h0-mini": "bioptimus/H0-mini/pytorch_model.bin",
    "kaiko-vitl14": "1aurent/vit_large_patch14_reg4_dinov2.kaiko_ai_towards_large_pathology_fms"
    "/model.safetensors",
}
SMALL_CONFIG = {"num_hidden_layers": 2, "hidden_size": 48, "num_attention_heads": 2}


class Handler(BaseHTTPRequestHandler):
    """Serves ./served/OWNER/NAME/FILE, unless `server.answers` has a status for a part of it."""

    def do_HEAD(self):
        self.server.requests.append(self.path)
        if self.server.silent:
            self.rfile.read(1)  # Until the client gives up.
            return b""
        repo, _, file = self.path.partition("/resolve/main/")
        path = self.server.folder / repo.lstrip("/") / file
        answers = [answer for part, answer in self.server.answers.items() if part in self.path]
        found = (200, {}) if path.is_file() else (404, {"X-Error-Code": "EntryNotFound"})
        status, headers = answers[0] if answers else found
        body = path.read_bytes() if status == 200 else b""
        tag = hashlib.sha256(body).hexdigest()
        self.send_response(status)
        for header in {"X-Repo-Commit": COMMIT, "ETag": tag, **headers}.items():
            self.send_header(*header)
        self.send_header("Content-Length", len(body))
        self.end_headers()
        return body

    def do_GET(self):
        self.wfile.write(self.do_HEAD())

    def log_message(self, *_):
        pass


def point_at(monkeypatch, port):
    """What HF_ENDPOINT does, which the client reads once, as it is imported."""
    endpoint = f"http://127.0.0.1:{port}"
    template = endpoint + "/{repo_id}/resolve/{revision}/{filename}"
    monkeypatch.setenv("HF_ENDPOINT", endpoint)
    monkeypatch.setattr("huggingface_hub.constants.ENDPOINT", endpoint)
    monkeypatch.setattr("huggingface_hub.constants.HUGGINGFACE_CO_URL_TEMPLATE", template)
    monkeypatch.setattr("huggingface_hub.hf_api.api.endpoint", endpoint)


@pytest.fixture
def server(monkeypatch, tmp_path):
    cache = str(tmp_path / "cache")
    for name, value in (
        ("HF_HUB_CACHE", cache),
        ("HF_HUB_OFFLINE", False),
        ("HF_HUB_DISABLE_IMPLICIT_TOKEN", True),
    ):
        monkeypatch.setenv(name, str(value))
        monkeypatch.setattr(f"huggingface_hub.constants.{name}", value)
    for name in ("uni", "virchow2", "phikon", "phikon-v2", "midnight", *FILES):
        preset = PRESETS[name]
        monkeypatch.setitem(PRESETS, name, replace(preset, arguments=preset.arguments | SMALL))
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as served:
        served.folder, served.answers = tmp_path / "served", {}
        served.requests, served.silent = [], False
        threading.Thread(target=served.serve_forever, args=(0.01,), daemon=True).start()
        point_at(monkeypatch, served.server_port)
        yield served
        served.shutdown()


@pytest.fixture
def transformers(monkeypatch):
    library = pytest.importorskip("transformers")
    # It keeps a client for the first endpoint that it used.
    monkeypatch.setattr("transformers.utils.hub._hf_api", None, raising=False)
    return library


def load(model, weights="pretrained", **settings):
    return load_encoder(Settings(model=model, weights=weights, **settings))


def shaken(model):
    """With no two tensors alike, so that a swap of them shows."""
    for parameter in model.requires_grad_(False).parameters():
        parameter.add_(0.05 * torch.randn_like(parameter))
    return model.eval()


def publish_uni(server, **options):
    folder = server.folder / "MahmoodLab/UNI"
    folder.mkdir(parents=True)
    config = {"architecture": "vit_large_patch16_224", "pretrained_cfg": {"num_classes": 1000}}
    (folder / "config.json").write_text(json.dumps(config))
    model = timm.create_model(config["architecture"], **{"init_values": 1, **SMALL, **options})
    torch.save(model.state_dict(), folder / "pytorch_model.bin")
    return model.eval()


@pytest.mark.parametrize(
    ("status", "headers", "message"),
    [
        (401, {"X-Error-Code": "GatedRepo"}, "MahmoodLab/UNI is gated"),
        (403, {"X-Error-Code": "GatedRepo"}, "MahmoodLab/UNI is gated"),
        (403, {}, r"refused \(HTTP 403\): it is gated"),
        (401, {"X-Error-Message": "Invalid credentials in Authorization header"}, "your token"),
        (401, {}, "does not exist"),
        (404, {"X-Error-Code": "RepoNotFound"}, "does not exist"),
        (503, {}, "failing or busy"),
    ],
)
def test_each_refusal_is_named(server, status, headers, message):
    server.answers["UNI"] = status, headers
    for model in ("uni", "hf-hub:MahmoodLab/UNI"):
        with pytest.raises(InputError, match=message):
            load(model)
    encoder = load("uni", "auto")
    assert encoder.weights.kind == "random" and "random weights" in encoder.notice
    with pytest.raises(InputError, match="--weights random"):
        load("uni", "auto", embeddings="out")


def test_a_403_for_the_weights_alone_is_no_connection_error(server):
    publish_uni(server)
    server.answers = {".safetensors": (403, {}), ".bin": (403, {})}
    with pytest.raises(InputError, match=r"refused \(HTTP 403\)"):
        load("uni")


def test_the_endpoint_comes_from_the_environment(server):
    server.answers["a/b"] = 403, {"X-Error-Code": "GatedRepo"}
    script = "from wsiprof.engine.encoders.huggingface import *; print(why_unavailable('a/b'))"
    assert b"a/b is gated" in subprocess.check_output(
        [sys.executable, "-c", script], env=os.environ
    )


def test_no_connection_offline_mode_and_a_bad_id_are_told_apart(server, monkeypatch):
    with pytest.raises(InputError, match="not a hub id"):
        load("hf-hub:a/b/c")
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        point_at(monkeypatch, deaf.getsockname()[1])
        with pytest.raises(InputError, match="the hub cannot be reached"):
            load("uni")
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    with pytest.raises(InputError, match="offline mode is on"):
        load("uni")


def fall_silent(server, monkeypatch):
    """From now on no request is answered. The short waits only make a failure come sooner."""
    server.requests.clear()
    server.silent = True
    monkeypatch.setattr(huggingface, "_TIMEOUT_SECONDS", 0.1)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_ETAG_TIMEOUT", 0.1)


def publish_test_vit(server, repo, file="pytorch_model.bin", **options):
    folder = server.folder / repo
    folder.mkdir(parents=True)
    model = shaken(timm.create_model("test_vit", **options))
    stated = timm.models.get_pretrained_cfg("test_vit").to_dict()
    config = {"architecture": "test_vit", "pretrained_cfg": stated}
    (folder / "config.json").write_text(json.dumps(config))
    (save_file if file.endswith("safetensors") else torch.save)(model.state_dict(), folder / file)
    return model


def test_a_preset_loads_through_timm_and_then_from_the_cache(server, monkeypatch):
    model = publish_uni(server)
    encoder = load("uni", "auto")
    torch.testing.assert_close(encoder.module(TILES), model.forward_features(TILES)[:, 0])
    assert (encoder.weights.kind, encoder.weights.revision) == ("pretrained", COMMIT)
    fall_silent(server, monkeypatch)
    assert load("uni").weights == load("hf-hub:MahmoodLab/UNI").weights == encoder.weights
    assert server.requests == []


@pytest.mark.parametrize("files", [["config.json", "pytorch_model.bin"], ["pytorch_model.bin"]])
def test_uni_is_found_under_tridents_spelling(server, monkeypatch, files):
    model = publish_uni(server)
    # An earlier try under our spelling left no weights.
    if "config.json" in files:
        huggingface_hub.hf_hub_download("MahmoodLab/UNI", "config.json")
    (server.folder / "MahmoodLab/UNI").rename(server.folder / "MahmoodLab/uni")
    for file in files:
        huggingface_hub.hf_hub_download("MahmoodLab/uni", file)
    fall_silent(server, monkeypatch)
    encoder = load("uni", "auto", embeddings="out")
    torch.testing.assert_close(encoder.module(TILES), model.forward_features(TILES)[:, 0])
    assert (encoder.weights.revision, server.requests) == (COMMIT, [])


@pytest.mark.parametrize("file", ["pytorch_model.bin", "model.safetensors"])
@pytest.mark.parametrize(
    ("name", "again", "repo"),
    [
        ("test_vit", "test_vit", "timm/test_vit.r160_in1k"),
        ("hf-hub:lab/Small", "hf-hub:LAB/small", "lab/Small"),
    ],
)
def test_a_cached_timm_model_needs_no_request(server, monkeypatch, name, again, repo, file):
    model = publish_test_vit(server, repo, file)
    first = load(name)
    fall_silent(server, monkeypatch)
    encoder = load(again)
    torch.testing.assert_close(encoder.module.pos_embed, model.pos_embed)
    assert (encoder.weights.sha256, encoder.weights.revision) == (first.weights.sha256, COMMIT)
    assert load(again, "random").transform.size == 160
    assert server.requests == []


def test_a_cached_transformers_model_needs_no_request(server, transformers, monkeypatch):
    config = transformers.ViTConfig(intermediate_size=64, **SMALL_CONFIG)
    folder = server.folder / "owkin/phikon"
    transformers.ViTModel(config).save_pretrained(folder, max_shard_size="99KB")
    for file in folder.iterdir():
        huggingface_hub.hf_hub_download("owkin/phikon", file.name)
    first = load("phikon")
    with pytest.raises(huggingface_hub.errors.EntryNotFoundError):
        huggingface_hub.hf_hub_download("owkin/phikon", "preprocessor_config.json")
    fall_silent(server, monkeypatch)
    assert load("phikon").weights == first.weights
    assert "has no preprocessor_config.json" in load("hf-hub:Owkin/Phikon").notice
    assert server.requests == []

    next(huggingface.cached_weights("owkin/phikon").parent.glob("model-00001-*")).unlink()
    with pytest.raises(InputError, match="the hub cannot be reached"):
        load("phikon")
    assert len(server.requests) == 1


def test_a_timm_repository_whose_config_leaves_out_layers_is_refused(server):
    publish_test_vit(server, "lab/scaled", init_values=1e-5)
    with pytest.raises(InputError, match=r"no place for, such as blocks\.0\.ls1"):
        load("hf-hub:lab/scaled")
    publish_test_vit(server, "lab/shallow", depth=5)
    with pytest.raises(InputError, match="lacks 12"):
        load("hf-hub:lab/shallow")


def test_a_preprocessors_own_scale_is_followed_and_other_steps_are_refused(server, transformers):
    config = transformers.ViTConfig(intermediate_size=64, **SMALL_CONFIG)
    for name, step in (("raw", {"do_rescale": False}), ("bgr", {"do_flip_channel_order": True})):
        transformers.ViTModel(config).save_pretrained(folder := server.folder / "lab" / name)
        stated = {"image_mean": 127.5, "image_std": 51, **step}
        (folder / "preprocessor_config.json").write_text(json.dumps(stated))
    transform = load("hf-hub:lab/raw", crop=0.875, interpolation="bicubic").transform
    assert (transform.mean, transform.std) == ((0.5,) * 3, (0.2,) * 3)
    assert (transform.size, transform.input_size, transform.interpolation) == (256, 224, "bicubic")
    with pytest.raises(InputError, match="do_flip_channel_order"):
        load("hf-hub:lab/bgr", embeddings="out")


def test_a_hub_checkpoint_that_does_not_fit_is_refused(server):
    publish_uni(server, init_values=None)
    with pytest.raises(InputError, match="checkpoint of MahmoodLab/UNI lacks 4"):
        load("uni")


@pytest.mark.parametrize("name", FILES)
def test_a_presets_file_is_fetched_by_its_own_name_and_then_cached(server, name):
    preset, path = PRESETS[name], server.folder / FILES[name]
    path.parent.mkdir(parents=True)
    state = shaken(preset_models.with_random_weights(preset)).state_dict()
    (save_file if path.suffix == ".safetensors" else torch.save)(state, path)
    if name in ("h0-mini", "kaiko-vitl14"):
        config = {"architecture": preset.architecture, "pretrained_cfg": {"num_classes": 0}}
        path.with_name("config.json").write_text(json.dumps(config))
    expected = load(name, str(path), tile_size=224)
    torch.testing.assert_close(load(name, tile_size=224).module(TILES), expected.module(TILES))
    server.requests.clear()
    weights = load(f"hf-hub:{preset.hub_id}").weights
    assert (weights.sha256, weights.revision) == (expected.weights.sha256, COMMIT)
    assert server.requests == []


def test_a_gated_repository_without_a_config_is_called_gated(server):
    server.answers["pytorch_model_vision.bin"] = (401, {"X-Error-Code": "GatedRepo"})
    with pytest.raises(InputError, match="conchv1_5 is gated"):
        load("conch-v1.5")


@pytest.mark.parametrize(
    ("name", "kind", "options"),
    [
        ("phikon", "vit", {"intermediate_size": 192, "layer_norm_eps": 1e-3}),
        ("phikon-v2", "dinov2", {"patch_size": 16}),
        ("midnight", "dinov2", {"use_swiglu_ffn": True, "image_size": 518}),
    ],
)
def test_a_transformers_preset_is_the_same_from_the_hub_and_from_its_file(
    server, transformers, name, kind, options
):
    config = transformers.AutoConfig.for_model(kind, **SMALL_CONFIG, **options)
    model = shaken(transformers.AutoModel.from_config(config))
    folder = server.folder / PRESETS[name].hub_id
    model.save_pretrained(folder)
    torch.save(model.state_dict(), folder / "state.pt")
    tokens = model(TILES).last_hidden_state
    parts = [tokens[:, 0], tokens[:, 1:].mean(1)] if name == "midnight" else [tokens[:, 0]]
    for weights in ("pretrained", str(folder / "model.safetensors"), str(folder / "state.pt")):
        encoder = load(name, weights)
        torch.testing.assert_close(encoder.module(TILES), torch.cat(parts, 1), rtol=0, atol=1e-4)
        assert encoder.from_timm


def test_a_transformers_repository_takes_each_kind_of_weights(server, transformers):
    config = transformers.ViTConfig(intermediate_size=64, **SMALL_CONFIG)
    model = shaken(transformers.ViTForImageClassification(config))
    folder = server.folder / "lab/vit"
    model.save_pretrained(folder)
    assert "normalisation of lab/vit is unknown" in load("hf-hub:lab/vit").notice
    with pytest.raises(InputError, match=r"has no preprocessor_config\.json"):
        load("hf-hub:lab/vit", embeddings="out")
    preprocessor = {"size": 96, "image_mean": [0.1, 0.2, 0.3], "image_std": 0.5}
    (folder / "preprocessor_config.json").write_text(json.dumps(preprocessor))
    tiles = TILES[..., :96, :96]
    expected = model.vit(tiles, interpolate_pos_encoding=True).last_hidden_state[:, 0]
    state = load_file(folder / "model.safetensors")
    torch.save({"state_dict": {f"module.{k}": v for k, v in state.items()}}, "wrapped.pt")
    for weights in ("pretrained", "wrapped.pt"):
        encoder = load("hf-hub:lab/vit", weights)
        torch.testing.assert_close(encoder.module(tiles), expected)
    transform = encoder.transform
    assert (transform.size, transform.mean, transform.std) == (96, (0.1, 0.2, 0.3), (0.5,) * 3)
    assert load("hf-hub:lab/vit", "random").weights == load("hf-hub:lab/vit", "random").weights

    deeper = {k.replace(".1.", ".2."): v.clone() for k, v in state.items() if ".1." in k}
    for changed, message in (
        ({k: v for k, v in state.items() if ".1." not in k}, "lacks 16"),
        (state | {"vit.layernorm.bias": torch.ones(3)}, "layernorm.bias of another shape"),
        (state | deeper, "no place for"),
    ):
        save_file(changed, "w.safetensors")
        with pytest.raises(InputError, match=message):
            load("hf-hub:lab/vit", "w.safetensors")


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"model_type": "own", "auto_map": {"AutoModel": "own.Model"}}, "never run"),
        ({"model_type": "bert"}, "does not take images alone"),
    ],
)
def test_a_repository_that_is_no_stock_image_model_is_refused(
    server, transformers, config, message
):
    (server.folder / "lab/own").mkdir(parents=True)
    (server.folder / "lab/own/config.json").write_text(json.dumps(config))
    with pytest.raises(InputError, match=message):
        load("hf-hub:lab/own", "auto")


def test_the_missing_extra_is_named(server, monkeypatch):
    (server.folder / "owkin/phikon").mkdir(parents=True)
    (server.folder / "owkin/phikon/config.json").write_text('{"model_type": "vit"}')
    monkeypatch.setitem(sys.modules, "transformers", None)
    for model in ("phikon", "hf-hub:owkin/phikon"):
        with pytest.raises(InputError, match=r"wsiprof\[transformers\]"):
            load(model)
    assert "wsiprof[transformers]" in load("phikon", "auto").notice


def test_dinov2_small_matches_transformers_own_output(transformers, monkeypatch):
    repo = "facebook/dinov2-small"
    if reason := huggingface.why_unavailable(repo):
        pytest.skip(reason)
    encoder = load(f"hf-hub:{repo}")
    with torch.no_grad():
        expected = transformers.AutoModel.from_pretrained(repo)(TILES[:1]).pooler_output
        torch.testing.assert_close(encoder.module(TILES[:1]), expected)
    stated = json.loads(
        Path(huggingface_hub.hf_hub_download(repo, "preprocessor_config.json")).read_text()
    )
    transform = encoder.transform
    assert [*transform.mean, *transform.std] == stated["image_mean"] + stated["image_std"]
    assert (transform.size, transform.pooling, len(encoder.weights.revision)) == (224, "cls", 40)

    # The same real file, in the timm model of its shapes.
    recipe = {"architecture": "vit_small_patch14_dinov2", "arguments": {"img_size": 224}}
    monkeypatch.setitem(PRESETS, "phikon-v2", replace(PRESETS["phikon-v2"], **recipe))
    converted = load("phikon-v2", huggingface_hub.hf_hub_download(repo, "model.safetensors"))
    torch.testing.assert_close(converted.module(TILES[:1]), expected, rtol=0, atol=1e-3)
