"""A checkpoint as DINOv2's training code writes it, under timm's names."""

import re

from wsiprof.engine.encoders.checkpoints import State, strip_prefixes

# Sharded training groups the blocks, and each keeps its number in the whole model.
_GROUP = re.compile(r"^blocks\.\d+\.(?=\d+\.)")
_REGISTERS = "register_tokens"


def adapt(state: State) -> State:
    """One that has timm's names already keeps them."""
    backbone = strip_prefixes(state, ["cls_token"])
    if not (_REGISTERS in backbone or any(map(_GROUP.match, backbone))):
        return state
    converted = {_GROUP.sub("blocks.", name): tensor for name, tensor in backbone.items()}
    if {_REGISTERS, "cls_token", "pos_embed"} <= converted.keys():
        # With registers, timm keeps positions for the patches alone.
        positions = converted["pos_embed"].float()
        converted["cls_token"] = converted["cls_token"] + positions[:, :1]
        converted["pos_embed"] = positions[:, 1:]
        converted["reg_token"] = converted.pop(_REGISTERS)
    return converted
