"""A GGUF file, as the fast path's loader reads any checkpoint."""

from functools import partial
from typing import Any

import torch
import transformers
from torch import nn

from strata.config import Config
from strata.errors import ModelError
from strata.kernels.hardware import gist
from strata.models.gguf.configs import config_fields
from strata.models.gguf.header import Header, NeedsLlamaCpp
from strata.models.protocol import Model
from strata.models.pytorch import checkpoint, mtp_weights
from strata.models.pytorch.devices import read_dtype, read_shares
from strata.models.pytorch.gguf.tensors import Tensors
from strata.models.pytorch.loading import load_fast
from strata.models.pytorch.quant.filling import fill
from strata.models.pytorch.structure import NotFast

_HEAD_NAMES = {name: name for name in ("enorm", "hnorm", "eh_proj")}
_HEAD_NAMES["model.norm"] = "shared_head_norm"
_NOT_THE_HEADS = ("model.embed_tokens.weight", "lm_head.weight")


def load_file(header: Header, options: Config, least_context: int = 0) -> Model:
    """What the fast path cannot take is for llama.cpp, and never for the fallback."""
    shares, file = read_shares(options), GgufFile(header, options)
    dtype = read_dtype(options.dtype, [share.device for share in shares], file.config)
    try:
        return load_fast(file, dtype, shares, options, least_context)
    except NotFast as refusal:
        raise NeedsLlamaCpp(refusal) from None


class GgufFile:
    def __init__(self, header: Header, options: Config) -> None:
        fields = config_fields(header)
        try:
            with checkpoint.reporting(progress=False):
                self.config = transformers.AutoConfig.for_model(**fields)
        except Exception as error:  # its checks raise errors of several libraries
            raise NeedsLlamaCpp(f"transformers refuses its shape ({gist(error)})") from None
        self._header, self._options = header, options
        self._tensors = Tensors(header, self.config)
        self._fill = partial(fill, origin=str(header.path))

    def measure(self, outline: Any) -> None:
        self._fill(outline, self._tensors.of_model(outline), {"": "meta"})

    def read(self, dtype: torch.dtype, devices: dict[str, str]) -> Any:
        model = checkpoint.outline(self.config, self._options, dtype)
        sources = self._tensors.of_model(model)
        return self._fill(model, sources, devices, progress=self._options.progress)

    def read_mtp(self, outline: Any) -> nn.ModuleDict | None:
        """As a model of one layer, which has the head's other parts beside it."""
        stem = f"blk.{self.config.num_hidden_layers}.nextn."
        if not any(name.startswith(stem) for name in self._header.tensors):
            return None
        config = mtp_weights.of_one_layer(self.config)
        model = checkpoint.outline(config, self._options, outline.dtype)
        decoder = model.get_decoder()
        modules = mtp_weights.inputs_of(decoder).to(outline.dtype)
        for name, module in modules.items():
            model.add_module(name, module)

        def name_of(name: str) -> str:
            if own := _HEAD_NAMES.get(name.removesuffix(".weight")):
                return f"{stem}{own}.weight"
            return self._tensors.name_of(name, self.config.num_hidden_layers)

        slots = {n: slot for n, slot in model.state_dict().items() if n not in _NOT_THE_HEADS}
        blank = dict.fromkeys(_NOT_THE_HEADS, lambda _: torch.zeros(1, config.hidden_size))
        try:
            self._fill(model, self._tensors.sources(slots, name_of) | blank, {"": "cpu"})
        except (NeedsLlamaCpp, ModelError) as reason:
            raise mtp_weights.UnfitHead(reason) from None
        return mtp_weights.with_layer(modules, decoder)
