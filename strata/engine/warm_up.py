"""Builds and tries the sampler on the model's own logits, before the engine says it is ready."""

import logging

import numpy as np

from strata.config import Config
from strata.errors import BackendError
from strata.kernels.backends import AUTO, REFERENCE, Backend, backend_beside, open_backend
from strata.kernels.history import History
from strata.kernels.window import Window
from strata.models.protocol import Feed, Model
from strata.sampling import Sampling

_log = logging.getLogger(__name__)


def tried_backend(options: Config, model: Model) -> Backend:
    """Under `auto`, one that fails gives way to NumPy. One that was named never does."""
    if model.gpu and options.backend == AUTO:
        backend = backend_beside(model.gpu)
    else:
        backend = open_backend(options.backend, model.device)
    if backend.device is None:
        return backend
    try:
        _try(backend, model, options.nan_guard)
    except BackendError as error:
        if options.backend != AUTO:
            raise
        _log.warning("sampling on the CPU, which is slower: %s", str(error).partition("\n")[0])
        return Backend(REFERENCE)
    return backend


def _try(backend: Backend, model: Model, guard: bool) -> None:
    """A mask leaves two tokens and a bias bans one of them, so the pick is known."""
    picker = backend.picker(vocab=model.vocab, max_rows=model.max_rows, guard=guard)
    pair = (0, model.vocab - 1)
    mask = np.zeros((1, -(-model.vocab // 32)), np.uint32)
    for token in pair:
        mask[0, token // 32] |= 1 << token % 32
    for wanted, banned in pair, pair[::-1]:
        sampling = Sampling(top_p=0.9, repetition_penalty=1.1, seed=0, logit_bias={banned: -100})
        history = History(pair)
        picker.load(
            [Window(sampling=sampling, position=1, history=history, mask=mask.view(np.int32))]
        )
        begun = model.begin([Feed(0, [wanted], 1, (0,))])
        try:
            begun.finish(picker.launch)
            (verdict,) = picker.collect()
        finally:
            begun.discard()
        if not verdict.nonfinite and verdict.tokens != [wanted]:  # NaN is the guard's to handle
            raise BackendError(
                f"the {backend.name} backend does not obey a mask and a bias: use --backend "
                "numpy, and please report it, with the output of `strata check`"
            )
