"""What a fast engine must offer."""

from abc import ABC, abstractmethod

import numpy as np
import pyarrow as pa

from streamds.columns.ragged import Ragged


class Refused(Exception):
    """An engine cannot be exact for this tokenizer. The message says why."""


class Engine(ABC):
    """Made from a ``Reference``, or else raises ``Refused``. Threads may share it, and it starts none."""

    name: str
    releases_gil = True  # For nearly all of its work.

    @abstractmethod
    def encode(self, texts: pa.LargeStringArray) -> tuple[Ragged, np.ndarray]:
        """The ids, and which texts are guarded: their ids may be wrong, and the reference must supply them."""

    @abstractmethod
    def encode_with_ends(self, texts: pa.LargeStringArray) -> tuple[Ragged, np.ndarray, np.ndarray, np.ndarray]:
        """As ``encode``, and then each token's start and end in its own text, in bytes."""
