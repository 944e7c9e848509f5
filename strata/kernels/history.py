"""The tokens that penalties look at."""

from collections.abc import Iterable, Sequence

import numpy as np
from numpy.typing import NDArray


class History:
    """Which ids a conversation holds, and how often its reply has each.

    It grows with the reply, so that a window's cost follows the distinct ids and not the context.
    """

    def __init__(
        self,
        prompt: Sequence[int] | NDArray[np.int64] = (),
        reply: Sequence[int] | NDArray[np.int64] = (),
    ) -> None:
        replied = np.asarray(reply, np.int64)
        self.ids: NDArray[np.int64] = np.union1d(np.asarray(prompt, np.int64), replied)
        self.reply_counts = np.bincount(self.ids.searchsorted(replied), minlength=len(self.ids))

    def extend(self, tokens: Iterable[int]) -> None:
        """Add committed tokens of the reply."""
        for token in tokens:
            index = self.ids.searchsorted(token)
            if index == len(self.ids) or self.ids[index] != token:
                self.ids = np.insert(self.ids, index, token)
                self.reply_counts = np.insert(self.reply_counts, index, 0)
            self.reply_counts[index] += 1
