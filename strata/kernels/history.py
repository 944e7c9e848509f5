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
        # Several times quicker than NumPy's set routines. The low bit marks the reply's tokens.
        marked = np.concatenate(
            [np.asarray(prompt, np.int32) * 2, np.asarray(reply, np.int32) * 2 + 1]
        )
        marked.sort()
        ids = marked >> 1
        is_first = np.ones(len(ids), np.bool_)
        np.not_equal(ids[1:], ids[:-1], out=is_first[1:])
        self.ids: NDArray[np.int64] = ids[is_first].astype(np.int64)
        self.reply_counts = np.add.reduceat(marked & 1, is_first.nonzero()[0])

    def extend(self, tokens: Iterable[int]) -> None:
        """Add committed tokens of the reply."""
        for token in tokens:
            index = self.ids.searchsorted(token)
            if index == len(self.ids) or self.ids[index] != token:
                self.ids = np.insert(self.ids, index, token)
                self.reply_counts = np.insert(self.reply_counts, index, 0)
            self.reply_counts[index] += 1
