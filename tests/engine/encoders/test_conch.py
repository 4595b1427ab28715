"""CONCH v1.5, against torch's own attention and position embeddings that are worked out by hand."""

from dataclasses import replace

import pytest
import timm
import torch
from torch.nn.functional import layer_norm

from wsiprof import InputError
from wsiprof.engine.encoders.load import load_encoder
from wsiprof.presets import PRESETS
from wsiprof.settings import Settings

TRUNK = {"depth": 1, "embed_dim": 48, "num_heads": 2, "init_values": 0.5}
WIDTH = 32
POOLER = {
    "attn_pool_contrast.query": (1, WIDTH),
    "attn_pool_contrast.ln_q.weight": (WIDTH,),
    "attn_pool_contrast.ln_q.bias": (WIDTH,),
    "attn_pool_contrast.ln_k.weight": (48,),
    "attn_pool_contrast.ln_k.bias": (48,),
    "attn_pool_contrast.to_q.weight": (WIDTH, WIDTH),
    "attn_pool_contrast.to_kv.weight": (2 * WIDTH, 48),
    "attn_pool_contrast.to_out.weight": (WIDTH, WIDTH),
    "ln_contrast.weight": (WIDTH,),
    "ln_contrast.bias": (WIDTH,),
}
TILES = torch.randn(2, 3, 224, 224, generator=torch.Generator().manual_seed(0))


@pytest.fixture
def trunk():
    torch.manual_seed(0)
    return timm.create_model("vit_large_patch16_224", num_classes=0, **TRUNK).eval()


@pytest.fixture
def state(trunk):
    pooler = {name: 0.5 * torch.randn(shape) for name, shape in POOLER.items()}
    return pooler | {f"trunk.{name}": tensor for name, tensor in trunk.state_dict().items()}


def load(state, **settings):
    torch.save(state, "vision.bin")
    preset = replace(PRESETS["conch-v1.5"], arguments=TRUNK, features=WIDTH)
    return load_encoder(Settings(model="conch-v1.5", weights="vision.bin", **settings), preset)


def ramp(edge):
    """Position embeddings that are each patch's column, after a class token's of -1."""
    columns = torch.cat([-torch.ones(1), torch.arange(edge).repeat(edge)])
    return columns.view(1, -1, 1).repeat(1, 1, 48)


def test_one_query_attends_to_all_tokens_with_eight_heads(trunk, state):
    query, q_gain, q_bias, k_gain, k_bias, to_q, to_kv, to_out, gain, bias = map(state.get, POOLER)
    attention = torch.nn.MultiheadAttention(
        WIDTH, 8, bias=False, kdim=48, vdim=48, batch_first=True
    )
    matrices = ("q_proj_weight", "k_proj_weight", "v_proj_weight", "out_proj.weight")
    attention.load_state_dict(dict(zip(matrices, (to_q, *to_kv.chunk(2), to_out), strict=True)))
    tokens = layer_norm(trunk.forward_features(TILES), [48], k_gain, k_bias)
    queries = layer_norm(query, [WIDTH], q_gain, q_bias).expand(2, 1, WIDTH)
    expected = layer_norm(attention(queries, tokens, tokens)[0][:, 0], [WIDTH], gain, bias)
    torch.testing.assert_close(load(state, tile_size=224).module(TILES), expected)


def test_positions_are_stretched_for_448_px_with_dinos_margin(state):
    encoder = load(state | {"trunk.pos_embed": ramp(14)})
    assert (encoder.transform.input_size, encoder.transform.pooling) == (448, "attention")
    positions = encoder.module.backbone.trunk.pos_embed[0, :, 0]
    assert (len(positions), positions[0]) == (1 + 28 * 28, -1)
    # Column 20 samples at 20.5 * 14 / 28.1 - 0.5 = 9.7135, where torch's cubic of a ramp is
    # 9.6699. Without the margin it would be 9.7031.
    assert positions[1 + 20].item() == pytest.approx(9.6699, abs=1e-3)
    assert encoder.module(torch.zeros(1, 3, 448, 448)).shape == (1, WIDTH)


def test_a_files_larger_grid_is_first_averaged_down_to_the_trunks(state):
    trunk = load(state | {"trunk.pos_embed": ramp(28)}, tile_size=224).module.backbone.trunk
    torch.testing.assert_close(trunk.pos_embed[0, 1:15, 0], 2 * torch.arange(14) + 0.5)


def test_a_bare_vits_file_is_refused(trunk):
    with pytest.raises(InputError, match=r"lacks \d+ of the model's tensors"):
        load(trunk.state_dict())


def test_half_precision_is_close_under_autocast_and_cast_whole(state):
    model, tiles = load(state, tile_size=64).module, TILES[..., :64, :64]
    expected = model(tiles)
    with torch.autocast("cpu", torch.float16):
        mixed = model(tiles)
    for output in (mixed, model.half()(tiles.half())):
        torch.testing.assert_close(output.float(), expected, rtol=0, atol=0.02)
