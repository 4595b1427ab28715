"""Private copies of batches, made in the memory of copies that their owner has let go of."""

import weakref
from collections import deque

import numpy as np

from wsiprof.engine.slides.header import Pixels

# A loop holds one batch while it asks for the next.
_SPARES = 2


class CopyPool:
    """The kernel clears fresh memory first, which costs as much as the copy."""

    def __init__(self) -> None:
        self._spares: deque[Pixels] = deque(maxlen=_SPARES)

    def copy(self, pixels: Pixels) -> Pixels:
        memory = self._spares.pop() if self._spares else None
        if memory is None or len(memory) != pixels.size:
            memory = np.empty(pixels.size, np.uint8)
        # Through a memoryview, so that every later view keeps this array alive, not only `memory`.
        owner = np.frombuffer(memory.data, np.uint8)
        weakref.finalize(owner, _give_back, weakref.ref(self._spares), memory).atexit = False
        owner[:] = pixels.reshape(-1)
        return owner.reshape(pixels.shape)


def _give_back(spares: "weakref.ref[deque[Pixels]]", memory: Pixels) -> None:
    if (wanted := spares()) is not None:
        wanted.append(memory)
