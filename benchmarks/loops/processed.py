"""Runs transformers' own logits processors inside Strata's engine.

Every method then shares one model runner, one sampler and the same seeds.
"""

import torch
from transformers import (
    LogitsProcessor,
    NoRepeatNGramLogitsProcessor,
    RepetitionPenaltyLogitsProcessor,
)

from strata.engine.step import Engine

PROCESSORS = {
    "repetition_penalty=1.2": RepetitionPenaltyLogitsProcessor(1.2),
    "no_repeat_ngram_size=4": NoRepeatNGramLogitsProcessor(4),
}
BANNED = -1e4  # the guard would take a processor's -inf for poison


class Processed:
    """Stands in for an engine's model, and for its one pass at a time. It takes no drafts."""

    def __init__(self, engine: Engine, processor: LogitsProcessor) -> None:
        self._model, self._scheduler, self._processor = engine.model, engine.scheduler, processor
        engine.runs_ahead = False  # its passes would go round `begin`

    def __getattr__(self, name):
        return getattr(self._model, name)

    def begin(self, feeds):
        tokens = {
            sequence.slot.index: sequence.tokens for sequence in self._scheduler.running.values()
        }
        self._histories = [tokens[feed.slot] for feed in feeds if feed.rows]
        self._pass = self._model.begin(feeds)
        self.commit, self.discard = self._pass.commit, self._pass.discard
        return self

    def finish(self, launch, *, capturable=False):
        return self._pass.finish(lambda logits, stream: launch(self._process(logits), stream))

    def _process(self, logits):
        logits = torch.as_tensor(logits).clone()
        for row, history in enumerate(self._histories):
            ids = torch.tensor([history], device=logits.device)
            logits[row] = self._processor(ids, logits[row : row + 1]).clamp(min=BANNED)
        return logits
