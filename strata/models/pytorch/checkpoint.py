"""Reads a model through transformers: first its shape, then its weights."""

import copy
import json
import re
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import torch
import transformers
from huggingface_hub import file_exists, hf_hub_download, try_to_load_from_cache
from safetensors import SafetensorError, safe_open
from transformers import modeling_utils
from transformers.utils import SAFE_WEIGHTS_INDEX_NAME, SAFE_WEIGHTS_NAME, logging
from transformers.utils.hub import cached_file

from strata.config import Config
from strata.errors import ModelError, StrataError
from strata.models.hub import hub_errors
from strata.models.names import local_path
from strata.models.pytorch.memory import room_for
from strata.models.pytorch.structure import towers


def read_config(options: Config) -> Any:
    name = options.model
    if not (folder := local_path(name)).is_dir():
        with hub_errors(name), reporting(progress=False):
            hf_hub_download(name, "config.json")
    elif not (folder / "config.json").is_file():
        raise ModelError(f"{name} is not a model folder: it has no config.json")
    with _explained(options):
        config = transformers.AutoConfig.from_pretrained(
            _source(options), trust_remote_code=options.trust_remote_code
        )
        _forget_training(config)
    return config


def _forget_training(config: Any) -> None:
    """A config may record how its model was last called, which says nothing of the model."""
    for part in config, config.get_text_config():
        part.return_dict = True
        for name in "output_router_logits", "output_hidden_states", "output_attentions":
            if getattr(part, name, False):
                setattr(part, name, False)
    if "flash" in str(config._attn_implementation):
        config._attn_implementation = None


def model_class(config: Any) -> Any:
    """Some multimodal models, such as Mistral 3, have no class for text alone."""
    is_multimodal = type(config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
    if is_multimodal and type(config) not in transformers.MODEL_FOR_CAUSAL_LM_MAPPING:
        is_decoder = not (config.is_encoder_decoder or config.get_text_config().is_encoder_decoder)
        if is_decoder and "AutoModelForCausalLM" not in getattr(config, "auto_map", ()):
            return transformers.AutoModelForImageTextToText
    return transformers.AutoModelForCausalLM


def outline(config: Any, options: Config, dtype: torch.dtype) -> Any:
    """The model with no memory behind its weights."""
    config = copy.deepcopy(config)  # a model writes its choices there
    with _explained(options), torch.device("meta"):
        return (
            model_class(config)
            .from_config(config, dtype=dtype, trust_remote_code=options.trust_remote_code)
            .eval()
        )


def read_weights(config: Any, options: Config, dtype: torch.dtype, devices: dict[str, str]) -> Any:
    """`devices` maps the names of modules to where their weights go."""
    with _explained(options):
        loaded: Any = model_class(config).from_pretrained(
            _source(options),
            config=config,
            dtype=dtype,
            device_map=devices,
            trust_remote_code=options.trust_remote_code,
            output_loading_info=True,
            ignore_mismatched_sizes=True,
        )
    model, report = loaded
    unused = tuple(f"{name}." for name in towers(model))
    if bad := {name for name in filled_at_random(report) if not name.startswith(unused)}:
        raise ModelError(
            f"the weights of {options.model} do not match its config.json: {len(bad)} tensors "
            f"are missing or of another shape, such as {min(bad)}"
        )
    # transformers skips a method that it does not know, and takes FP8 codes for weights.
    scaled = {re.sub("_scale(_inv)?$", "", name) for name in report["unexpected_keys"]}
    if unscaled := {name for name in scaled & model.state_dict().keys() if name.endswith("weight")}:
        raise ModelError(
            f"cannot load {options.model}: transformers would ignore the scales of "
            f"{min(unscaled)}, given the quantisation that config.json names"
        )
    return model.requires_grad_(False)


def filled_at_random(report: dict[str, Any]) -> set[str]:
    """What transformers did not find, or found in another shape, before it went on."""
    return {*report["missing_keys"], *(entry[0] for entry in report["mismatched_keys"])}


def quantisation_of(config: Any, options: Config) -> dict[str, Any] | None:
    for part in config, config.get_text_config():
        if given := getattr(part, "quantization_config", None):
            return given if isinstance(given, dict) else dict(given.to_dict())
    # NVIDIA's Model Optimizer used to leave config.json as it was.
    return {"quant_method": "modelopt"} if _has(options, "hf_quant_config.json") else None


def _has(options: Config, name: str) -> bool:
    """Asks the hub once. With no network, a download would keep trying for half a minute."""
    if (folder := local_path(options.model)).is_dir():
        return (folder / name).is_file()
    if isinstance(try_to_load_from_cache(options.model, name), str):
        return True
    with suppress(Exception):  # its HTTP library, and so its errors, differ between versions
        return file_exists(options.model, name) and bool(_find(options, name))
    return False


def shards(options: Config, is_wanted: Callable[[str], bool] = bool) -> list[str]:
    """The safetensors files that may hold the wanted tensors. Only those are fetched."""
    if whole := _find(options, SAFE_WEIGHTS_NAME):
        return [whole]
    if not (index := _find(options, SAFE_WEIGHTS_INDEX_NAME)):
        return []
    with _explained(options):
        homes = json.loads(Path(index).read_bytes())["weight_map"]
        names = sorted({homes[name] for name in filter(is_wanted, homes)})
    found = {name: _find(options, name) for name in names}
    if missing := [name for name in names if not found[name]]:
        raise ModelError(f"cannot load {options.model}: {missing[0]} is missing or out of reach")
    return [*filter(None, found.values())]


def opened(file: str, origin: str) -> Any:
    try:
        return safe_open(file, "pt")
    except (SafetensorError, OSError) as error:
        raise ModelError(
            f"cannot load {origin}: {Path(file).name} is truncated or damaged ({error})"
        ) from None


def read_tensors(options: Config, is_wanted: Callable[[str], bool]) -> dict[str, torch.Tensor]:
    """Some of the tensors of a safetensors checkpoint."""
    files = [opened(file, options.model) for file in shards(options, is_wanted)]
    with _explained(options):
        return {name: f.get_tensor(name) for f in files for name in filter(is_wanted, f.keys())}


def _find(options: Config, name: str) -> str | None:
    with _explained(options):
        return cached_file(
            _source(options),
            name,
            _raise_exceptions_for_missing_entries=False,
            _raise_exceptions_for_connection_errors=False,
        )


@contextmanager
def for_stages() -> Iterator[None]:
    """Turns off two steps of transformers' loader that it has no switch for.

    Its dispatch would stream a CPU stage's weights to a GPU on every pass. Its warm-up puts all
    weights in one allocation, so those that are joined afterwards could never be given back.
    """
    names = vars(modeling_utils)
    steps = ("accelerate_dispatch", "caching_allocator_warmup")
    originals = {step: names[step] for step in steps if step in names}
    names.update(dict.fromkeys(originals, lambda *args, **kwargs: None))
    try:
        yield
    finally:
        names.update(originals)


def _source(options: Config) -> str:
    return str(folder) if (folder := local_path(options.model)).is_dir() else options.model


@contextmanager
def _explained(options: Config) -> Iterator[None]:
    try:
        with room_for("the weights"), reporting(progress=options.progress and sys.stderr.isatty()):
            yield
    except StrataError:
        raise
    except Exception as error:  # transformers passes on the errors of a dozen libraries
        raise ModelError(f"cannot load {options.model}: {_reason(error)}") from error


def _reason(error: Exception) -> str:
    text = " ".join(str(error).split())
    if "trust_remote_code" in text:
        return "it needs code of its own. Read that code, then allow it with --trust-remote-code"
    if "Unrecognized configuration class" in text:
        return "it is not a language model that continues text"
    return f"{text:.400}" or type(error).__name__


@contextmanager
def reporting(*, progress: bool) -> Iterator[None]:
    """Progress bars if they are wanted, and none of the warnings that our errors replace."""
    verbosity, hidden = logging.get_verbosity(), not progress and logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    if hidden:
        logging.disable_progress_bar()
    try:
        yield
    finally:
        logging.set_verbosity(verbosity)
        if hidden:
            logging.enable_progress_bar()
