"""Models with a multi-token-prediction head: a plain reference, and folders as real ones are.

`seeded_pair` is for comparing logits. `trained_pair` has learnt `cycle`, so its drafts hold.
"""

import atexit
import copy
import functools
import json
import random
import shutil
import tempfile
from dataclasses import dataclass
from pathlib import Path
from unittest import mock

import torch
import transformers
from safetensors.torch import load_file, save_file
from torch import nn

from strata.models.protocol import Feed
from strata.models.pytorch.reference import without_gpu_packages
from tests.support import seeded
from tests.support.contract import run, table, tokens

KINDS = ["qwen3.5", "qwen3.5-moe", "glm4-moe", "glm4-moe-lite", "deepseek-v3"]
ALPHABET = range(71, 81)  # plain characters, in the seeded tokenizer and in SmolLM2's
PERIOD = len(ALPHABET) ** 2

_QWEN_NAMES = {
    "enorm": "mtp.pre_fc_norm_embedding",
    "hnorm": "mtp.pre_fc_norm_hidden",
    "eh_proj": "mtp.fc",
    "layer": "mtp.layers.0",
    "norm": "mtp.norm",
}
_TRAINED_SHAPE = {  # one that llama.cpp takes too
    "num_hidden_layers": 2,
    "layer_types": ["linear_attention", "full_attention"],
    "full_attention_interval": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "head_dim": 32,
    "linear_num_key_heads": 1,
    "linear_num_value_heads": 2,
    "linear_value_head_dim": 16,
}


class Head(nn.Module):
    """A layer of the model's own class, of the kind of its last: full attention, and any MoE."""

    def __init__(self, model):
        super().__init__()
        config, decoder = copy.deepcopy(model.config), model.get_decoder()
        config._attn_implementation = config._experts_implementation = "eager"
        width, norm = config.hidden_size, type(decoder.norm)
        self.enorm, self.hnorm, self.norm = (norm(width, config.rms_norm_eps) for _ in range(3))
        self.eh_proj = nn.Linear(2 * width, width, bias=False)
        self.layer = type(decoder.layers[-1])(config, config.num_hidden_layers - 1)


@dataclass
class Pair:
    model: nn.Module
    head: Head

    def hidden_states(self, ids):
        """What the head reads beside `[batch, tokens]`: zeros, then the states after the norm."""
        with without_gpu_packages():
            states = self.model.get_decoder()(input_ids=ids, use_cache=False)[0]
        return nn.functional.pad(states, (0, 0, 1, 0))

    def head_states(self, ids, hidden):
        """The head's state after its norm, where position p reads `ids[p]` and `hidden[p]`."""
        head, decoder, count = self.head, self.model.get_decoder(), ids.shape[1]
        joined = torch.cat([head.enorm(decoder.embed_tokens(ids)), head.hnorm(hidden)], dim=-1)
        positions = torch.arange(count)[None]
        rows = head.layer(
            head.eh_proj(joined),
            attention_mask=torch.full((1, 1, count, count), -torch.inf).triu(1),
            position_embeddings=decoder.rotary_emb(joined, positions.expand(*self._axes, 1, -1)),
        )
        return head.norm(rows)

    def draft_logits(self, ids, count=1, *, unknown=()):
        """`[count, vocab]`, for greedy drafts after `ids`. `unknown` positions read zeros."""
        ids, rows = torch.tensor([ids]), []
        hidden = self.hidden_states(ids)[:, :-1]
        hidden[:, list(unknown)] = 0
        for _ in range(count):
            state = self.head_states(ids, hidden)[:, -1:]
            rows.append(self.model.lm_head(state))
            ids, hidden = torch.cat([ids, rows[-1].argmax(-1)], 1), torch.cat([hidden, state], 1)
        return torch.cat(rows, 1)[0].numpy()

    def head_tensors(self, *, stacked_experts=False):
        """Under the names of released checkpoints. Those of Qwen3.6 keep the experts stacked."""
        last = f"model.layers.{self.model.config.num_hidden_layers}"
        names = {part: f"{last}.{part}" for part in ("enorm", "hnorm", "eh_proj")}
        names |= {"layer": last, "norm": f"{last}.shared_head.norm"}
        tensors = {}
        for name, tensor in self.head.state_dict().items():
            part, rest = name.split(".", 1)
            name = f"{(_QWEN_NAMES if self._is_qwen else names)[part]}.{rest}"
            is_stack = ".experts." in name and not stacked_experts
            tensors |= _by_expert(name, tensor) if is_stack else {name: tensor}
        if not self._is_qwen:  # these repeat what they share with the model
            tensors[f"{last}.embed_tokens.weight"] = self.model.get_input_embeddings().weight
            tensors[f"{last}.shared_head.head.weight"] = self.model.lm_head.weight
        return {name: tensor.detach().clone() for name, tensor in tensors.items()}

    def save(self, path, *, tensors=None, tokenizer=True):
        """One safetensors file and a config that names the head. Returns the path as text."""
        transformers.utils.logging.disable_progress_bar()
        self.model.save_pretrained(path)
        weights, config = Path(path, "model.safetensors"), Path(path, "config.json")
        own = {name: tensor.clone() for name, tensor in load_file(weights).items()}
        tensors = self.head_tensors() if tensors is None else tensors
        save_file(own | tensors, weights, {"format": "pt"})
        fields = json.loads(config.read_text())
        fields.pop("num_mtp_layers", None)
        fields["mtp_num_hidden_layers" if self._is_qwen else "num_nextn_predict_layers"] = 1
        if "mlp_layer_types" in fields:
            fields["first_k_dense_replace"] = fields["mlp_layer_types"].count("dense")
        config.write_text(json.dumps(fields))
        if tokenizer:
            seeded.write_tokenizer(self.model.config.vocab_size, path)
        return str(path)

    @property
    def _is_qwen(self):
        return self.model.config.model_type.startswith("qwen")

    @property
    def _axes(self):
        """Qwen3.5 has a position for time, height and width."""
        return (3,) if self.model.config.model_type.startswith("qwen3_5") else ()


def _by_expert(name, stack):
    stem, _, matrix = name.rpartition(".")
    parts = ["gate_proj", "up_proj"] if matrix == "gate_up_proj" else [matrix]
    return {
        f"{stem}.{number}.{part}.weight": rows
        for number, expert in enumerate(stack)
        for part, rows in zip(parts, expert.chunk(len(parts)), strict=True)
    }


def seeded_pair(kind, *, seed=0, **options):
    """One of `KINDS`, or any kind of `seeded.build`, whose options it takes."""
    model = seeded.build("mla" if kind == "deepseek-v3" else kind, seed=seed, **options)
    with torch.device(model.device):
        head = Head(model).to(model.dtype).eval().requires_grad_(False)
    generator = torch.Generator(model.device).manual_seed(seed + 1)
    for name, tensor in head.state_dict().items():
        noise = torch.empty_like(tensor).normal_(generator=generator)
        if "norm" in name:
            tensor.add_(noise, alpha=0.1)
        else:
            tensor.copy_(noise * model.config.initializer_range)
    return Pair(model, head)


def cycle(count, start=0):
    """A de Bruijn sequence: two tokens fix the next, and one alone says nothing of it.

    No pair comes twice within `PERIOD` tokens, so suffix drafts are of no use there.
    """
    first, last = ALPHABET[0], ALPHABET[-1]
    ring = []
    for low in ALPHABET:
        ring += [low, *(token for high in range(low + 1, last + 1) for token in (low, high))]
    assert len(set(zip(ring, [*ring[1:], first], strict=True))) == PERIOD
    return [ring[(start + at) % PERIOD] for at in range(count)]


def trained_pair(vocab_size=515):
    """A Qwen3.5 hybrid and its head, which go on with `cycle` from five tokens up to `PERIOD`."""
    learnt = _trained()
    pair = seeded_pair("qwen3.5", vocab_size=vocab_size, **_TRAINED_SHAPE)
    pair.head.load_state_dict(learnt.head.state_dict())
    pair.model.lm_head.weight.zero_()  # so the tokens that were added are never picked
    for name, tensor in learnt.model.state_dict().items():
        pair.model.state_dict()[name][: len(tensor)] = tensor
    return pair


@functools.cache
def _trained(steps=80):
    pair = seeded_pair("qwen3.5", vocab_size=ALPHABET.stop, **_TRAINED_SHAPE)
    pair.model.model.layers[0].linear_attn.A_log.fill_(2)  # it learns sooner if it forgets fast
    both, starts = nn.ModuleList([pair.model, pair.head]), random.Random(0)
    optimiser = torch.optim.Adam(both.requires_grad_().parameters(), 0.01, (0.8, 0.95))
    # If its attention learnt to find the token before, the head would need no hidden state.
    pair.head.layer.self_attn.requires_grad_(False)
    with torch.enable_grad():
        for step in range(steps):
            optimiser.param_groups[0]["lr"] = 0.01 * min(1, 2 * (1 - step / steps))
            ids = torch.tensor([cycle(64, starts.randrange(PERIOD)) for _ in range(3)])
            states = [pair.hidden_states(ids)[:, 1:]]
            for _ in range(2):  # the first draft, and one that follows the head's own state
                before = nn.functional.pad(states[-1], (0, 0, 1, -1))
                states.append(pair.head_states(ids, before))
            logits = pair.model.lm_head(torch.cat(states)[:, 1:-1])
            loss = nn.functional.cross_entropy(logits.mT, ids[:, 2:].repeat(len(states), 1))
            optimiser.zero_grad()
            loss.backward()
            optimiser.step()
    both.requires_grad_(False)
    return pair


@functools.cache
def folder(kind, **options):
    """A temporary folder of a `seeded_pair`, or of the `trained` one, written once in a process."""
    path = tempfile.mkdtemp(prefix=f"strata-mtp-{kind}-")
    atexit.register(shutil.rmtree, path, ignore_errors=True)
    pair = trained_pair(**options) if kind == "trained" else seeded_pair(kind, **options)
    return pair.save(path)


def propose(model, lasts, counts):
    """Any runner's drafts. `lasts` maps slots to the tokens that follow what they hold."""
    feeds = [Feed(slot, [token], 1, table(model, slot)) for slot, token in lasts.items()]
    return model.mtp.propose(feeds, counts)


def drafted_logits(runner, slot, token, count=3):
    """`[count, vocab]`: what the PyTorch runner takes its drafts from, when it is uncaptured."""
    mtp, rows = runner.parts[-1].mtp, []
    output = mtp.output
    with mock.patch.object(mtp, "output", lambda hidden: rows.append(output(hidden)) or rows[-1]):
        (line,) = propose(runner, {slot: token}, [count])
    logits = torch.stack([step[0] for step in rows]).float().cpu().numpy()
    assert line == logits.argmax(1).tolist()
    return logits


def poison(runner, slot=0, *, position=None):
    """Write NaN into the PyTorch head's K/V of a position, or else into its last hidden state."""
    stage = runner.parts[-1]
    with stage.stream.entered():
        if position is None:
            stage.mtp.state(runner.marks[slot])[0].fill_(torch.nan)
        else:
            page, row = divmod(position, runner.page_tokens)
            store = stage.mtp.store
            store.page(int(store.tables[slot, page]))[-1][:, row] = torch.nan


def assert_windows_draft_as(pair, model, *, windows):
    """Three slots take windows that need padding, lose drafts, and draft to changing depths."""
    texts, held = [tokens(40, seed) for seed in range(3)], [3, 1, 2]
    run(model, *(Feed(slot, texts[slot][:at], 0) for slot, at in enumerate(held)))
    for turn in range(windows):
        feeds = [Feed(slot, texts[slot][at : at + 2], 2) for slot, at in enumerate(held)]
        kept = [1 + (slot + turn) % 2 for slot in range(3)]
        run(model, *feeds, kept=kept)
        held = [at + count for at, count in zip(held, kept, strict=True)]
        known = [text[: at + 1] for text, at in zip(texts, held, strict=True)]
        counts = [1 + (slot + turn) % 3 for slot in range(3)]
        found = propose(model, {slot: ids[-1] for slot, ids in enumerate(known)}, counts)
        for line, ids, count in zip(found, known, counts, strict=True):
            assert line == pair.draft_logits(ids, count).argmax(1).tolist()
