"""One llama.cpp context: a forward pass, and the calls on its memory. A slot is a sequence."""

import ctypes
import weakref
from collections.abc import Iterable
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

from strata.errors import ModelError, OutOfMemoryError
from strata.models.gguf.library import create, llama, logged_errors
from strata.models.gguf.weights import Weights, with_fields
from strata.models.protocol import Feed

State: TypeAlias = NDArray[np.uint8]
Rows: TypeAlias = NDArray[np.float32]

_ALLOCATION_FAILED = -2
_BYTES, _FLOATS = ctypes.POINTER(ctypes.c_uint8), ctypes.POINTER(ctypes.c_float)


class Context:
    """`settings` are fields of `llama_context_params`. An MTP head needs it `with_hidden`."""

    def __init__(self, weights: Weights, *, with_hidden: bool = False, **settings: object) -> None:
        api = self._api = llama()
        parameters = with_fields(api.llama_context_default_params(), settings)
        self.vocab: int = api.llama_vocab_n_tokens(weights.vocabulary)
        self._handle = create(api.llama_init_from_model, weights.handle, parameters)
        self._batch = api.llama_batch_ext_init(self._handle)
        self._memory = api.llama_get_memory(self._handle)
        self.weights = weights
        self.close = weakref.finalize(self, _free, weights, self._handle, self._batch)
        self.close.atexit = False
        if not self._memory:
            raise ModelError(f"{weights.path} is not a model that generates text")
        self.rollback: int = api.llama_n_rs_seq(self._handle)
        """The most tokens of the last window that recurrent state can forget."""
        self.micro_batch: int = api.llama_n_ubatch(self._handle)
        self.width: int = api.llama_model_n_embd_out(weights.handle)
        self.is_head: bool = parameters.ctx_type == api.LLAMA_CONTEXT_TYPE_MTP
        self._rows = self._tokens = 0  # of the last pass
        if with_hidden:
            api.llama_set_embeddings_nextn(self._handle, True, self.is_head)
        # What `forget` cannot take back, copied without leaving the device.
        self._recurrent_part = (
            api.LLAMA_STATE_SEQ_FLAGS_PARTIAL_ONLY | api.LLAMA_STATE_SEQ_FLAGS_ON_DEVICE
        )

    def run(self, feeds: Iterable[tuple[Feed, int]], hidden: Rows | None = None) -> Rows:
        self.queue(feeds, hidden)
        return self.logits()

    def queue(self, feeds: Iterable[tuple[Feed, int]], hidden: Rows | None = None) -> None:
        """Read each feed, starting at its position. On a GPU this does not wait.

        A head takes a row of `hidden` with each token.
        """
        api = self._api
        api.llama_batch_ext_clear(self._batch)
        self._rows = self._tokens = 0
        for feed, start in feeds:
            self._add(feed, start)
            self._rows += feed.rows
            self._tokens += len(feed.tokens)
        for index, row in enumerate(() if hidden is None else hidden):
            state = api.llama_embd(row.ctypes.data_as(_FLOATS), 1, self.width)
            api.llama_batch_ext_set_embd_state(self._batch, index, state)
        status = api.llama_process(self._handle, api.LLAMA_PROCESS_TYPE_DECODE, self._batch)
        if status == _ALLOCATION_FAILED:
            raise OutOfMemoryError("llama.cpp ran out of memory: lower --context or --gpu-layers")
        if status:
            raise ModelError(f"llama.cpp failed with status {status}: {logged_errors()}")

    def logits(self) -> Rows:
        """Wait for the last pass's. They lie in llama.cpp's own buffer, until the next pass."""
        shape = self._rows, self.vocab
        if not self._rows:
            return np.empty(shape, np.float32)
        logits: Rows = np.ctypeslib.as_array(self._api.llama_get_logits(self._handle), shape)
        _restore_nan(logits)
        return logits

    def hidden(self) -> Rows:
        """A copy of the last pass's hidden state at each token. A head needs a row for each."""
        hidden = np.empty((self._tokens, self.width), np.float32)
        source = self._api.llama_get_embeddings_nextn(self._handle)
        ctypes.memmove(hidden.ctypes.data, source, hidden.nbytes)
        return hidden

    def forget(self, slot: int, length: int) -> bool:
        """Mark a slot's cells from `length` on as free. Their bytes stay, and attention reads them.

        Recurrent state refuses any length but 0, unless it can be rolled back to there.
        """
        return bool(self._api.llama_memory_seq_rm(self._memory, slot, length, -1))

    def length(self, slot: int) -> int:
        return int(self._api.llama_memory_seq_pos_max(self._memory, slot)) + 1

    def zero(self) -> None:
        """Empty every slot, and overwrite all K/V and recurrent buffers with zeros."""
        self._api.llama_synchronize(self._handle)
        self._api.llama_memory_clear(self._memory, True)

    def state_bytes(self, slot: int) -> tuple[int, int]:
        """Of a slot's whole state, and of the part that is recurrent or in a sliding window."""
        size = self._api.llama_state_seq_get_size_ext
        partial = self._api.LLAMA_STATE_SEQ_FLAGS_PARTIAL_ONLY
        return size(self._handle, slot, 0), size(self._handle, slot, partial)

    def save(self, slot: int, *, recurrent_only: bool = False, spare: int = 0) -> State:
        """With `spare` bytes after it. A `recurrent_only` one holds until the slot's next."""
        flags = self._recurrent_part if recurrent_only else 0
        size = self._api.llama_state_seq_get_size_ext(self._handle, slot, flags)
        state = np.empty(size + spare, np.uint8)
        pointer = state.ctypes.data_as(_BYTES)
        if not self._api.llama_state_seq_get_data_ext(self._handle, pointer, size, slot, flags):
            raise ModelError(f"llama.cpp cannot save a conversation: {logged_errors()}")
        return state

    def load(self, slot: int, state: State, *, recurrent_only: bool = False) -> None:
        flags = self._recurrent_part if recurrent_only else 0
        pointer, size = state.ctypes.data_as(_BYTES), state.nbytes
        if not self._api.llama_state_seq_set_data_ext(self._handle, pointer, size, slot, flags):
            raise ModelError(f"llama.cpp cannot restore a conversation: {logged_errors()}")

    def _add(self, feed: Feed, start: int) -> None:
        api, first_row = self._api, len(feed.tokens) - feed.rows
        add, set_position = api.llama_batch_ext_add_token, api.llama_batch_ext_set_pos
        batch, position = ctypes.c_void_p(self._batch), (ctypes.c_int32 * 1)()
        for offset, token in enumerate(feed.tokens):
            if (index := add(batch, feed.slot, token)) < 0:
                raise ModelError(f"llama.cpp refuses a token of this pass, with status {index}")
            position[0] = start + offset
            set_position(batch, index, position)
            if offset >= first_row:
                api.llama_batch_ext_set_output_logits(self._batch, index, True)


def _restore_nan(logits: Rows) -> None:
    """ggml rounds a NaN hidden state to zeros before it multiplies K-quant weights.

    Most 2- to 6-bit files have such an output layer. Their poison is a row of zeros, which would
    pass any check and pick token 0 for ever.
    """
    for row in logits:
        if not row[0] and not row.any():
            row[:] = np.nan


def _free(weights: Weights, context: int, batch: int) -> None:
    """Takes `weights` so that they outlive the context, which reads them as it is freed."""
    llama().llama_batch_ext_free(batch)
    llama().llama_free(context)
