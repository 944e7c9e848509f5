"""The MTP head on the fast path, against a plain reference, in float32 with seeded weights."""

import functools
import json
import os
import re
import subprocess
import sys
from http.server import BaseHTTPRequestHandler
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from strata.config import Config
from strata.errors import InputError
from strata.models.load import load_model
from strata.models.protocol import Feed
from strata.models.pytorch import assembly, loading, mtp_weights, ops, parity, trial
from strata.models.pytorch.mtp import Mtp
from strata.models.pytorch.ops import plain
from tests.support import mtp, seeded
from tests.support.contract import begin, finish, restore, run, saved, table, tokens
from tests.support.hub import hub

IDS = tokens(60)
HYBRID, PAGED = "qwen3.5", "deepseek-v3"
pair_of = functools.cache(mtp.seeded_pair)


def load(folder, **options):
    place = {} if "layer_split" in options else {"device": "cpu"}
    shape = {"dtype": "float32", "context": 128, "slots": 3, "spare_slots": 0, "progress": False}
    return load_model(Config(model=str(folder), **shape | place | options))


@functools.cache
def _loaded(kind, **options):
    return load(mtp.folder(kind), **options)


def empty(kind, **options):
    model = _loaded(kind, **options)
    for slot in range(3):
        model.wipe(slot)
    return model


def assert_drafts(model, pair, ids, slot=0, **options):
    """The slot holds all of `ids` but the last."""
    expected = pair.draft_logits(ids, 3, **options)
    np.testing.assert_allclose(mtp.drafted_logits(model, slot, ids[-1]), expected, atol=2e-4)


def assert_has_head(model, pair):
    run(model, Feed(0, IDS[:20], 0))
    assert_drafts(model, pair, IDS[:21])


def logged(caplog):
    return [each.message for each in caplog.records if each.name.startswith("strata")]


@pytest.mark.parametrize("kind", [*mtp.KINDS, pytest.param("hybrid", id="qwen3-next")])
def test_draft_logits_are_the_references_through_chunks_and_rejected_drafts(kind):
    model, pair = empty(kind), pair_of(kind)
    assert_drafts(model, pair, IDS[:1])
    run(model, Feed(1, tokens(9, seed=1), 0), Feed(0, IDS[:3], 0))
    run(model, Feed(0, IDS[3:30], 1), Feed(1, [11, 12], 2))
    at = 30
    for kept, rejected in (1, 7), (3, 1), (8, 0):
        window = IDS[at : at + kept] + tokens(rejected, seed=at)
        run(model, Feed(1, [13], 1), Feed(0, window, len(window)), kept=[1, kept])
        at += kept
        assert_drafts(model, pair, IDS[: at + 1])


@pytest.mark.parametrize("kind", ["glm4-moe", "deepseek-v3"])
def test_draft_logits_are_those_of_transformers_own_head(kind):
    original = transformers.AutoModelForCausalLM.from_pretrained(mtp.folder(kind))
    original._keys_to_ignore_on_load_unexpected = [r"model\.layers\.4.*"]  # it knows real sizes
    head = transformers.modeling_layers.MtpModel.from_pretrained(original)
    ids, model = torch.tensor([IDS[:21]]), empty(kind)
    with torch.no_grad():
        hidden = torch.nn.functional.pad(original.model(ids[:, :-1])[0], (0, 0, 1, 0))
        _, expected, *_ = head(ids, hidden, torch.ones_like(ids), torch.arange(21)[None], None)
    run(model, Feed(0, IDS[:20], 0))
    np.testing.assert_allclose(mtp.drafted_logits(model, 0, IDS[20], 1), expected[0], atol=2e-4)


def test_a_head_needs_no_fusion(monkeypatch):
    monkeypatch.setattr(parity, "verified_fusions", lambda *_: frozenset())
    for kind in HYBRID, PAGED:
        assert_has_head(load(mtp.folder(kind)), pair_of(kind))


@pytest.mark.parametrize("kind", [HYBRID, PAGED])
def test_the_models_logits_are_the_same_bits_with_and_without_it(kind):
    def logits(model):
        rows = [run(model, Feed(0, IDS[:30], 2), Feed(1, IDS[:5], 1))]
        for at in range(30, 40, 2):
            if model.mtp:
                mtp.propose(model, {0: IDS[at]}, [7])
            rows.append(run(model, Feed(0, IDS[at : at + 4], 4), kept=[2]))
        return np.vstack(rows)

    with_it, without = empty(kind), empty(kind, mtp=False)
    np.testing.assert_array_equal(logits(with_it), logits(without))
    assert with_it.mtp and not without.mtp
    assert with_it.page_bytes > without.page_bytes and with_it.arithmetic != without.arithmetic
    assert with_it.rewinds == without.rewinds


def test_slots_draft_together_to_their_own_depths_and_stay_as_they_were():
    model, pair = empty(HYBRID), pair_of(HYBRID)
    texts = [tokens(length, seed=length) for length in (16, 9, 30)]
    run(model, *(Feed(slot, ids[:-1], 0) for slot, ids in enumerate(texts)))
    lasts = {slot: ids[-1] for slot, ids in enumerate(texts)}
    expected = [pair.draft_logits(ids, 5).argmax(1).tolist() for ids in texts]
    for counts in [1, 5, 3], [4, 0, 4], [0, 0, 0]:
        found = mtp.propose(model, lasts, counts)
        assert found == [line[:count] for line, count in zip(expected, counts, strict=True)]
    short = Feed(0, texts[0][-1:], 1, table(model, 0)[:1])  # its one page ends with this token
    assert model.mtp.propose([short], [1]) == [expected[0][:1]]
    with pytest.raises(InputError, match="do not fit 1 pages"):
        model.mtp.propose([short], [2])


def test_discarded_and_look_ahead_passes_under_a_layer_split():
    model, pair = empty(HYBRID, layer_split="cpu,cpu"), pair_of(HYBRID)
    run(model, Feed(0, IDS[:20], 0))
    for at, ahead, kept in (20, IDS[23:26], 2), (25, [11, 12, 13], 0):
        feeds = [Feed(0, IDS[at : at + 3], 3)], [Feed(0, ahead, 3)]
        first, second = (begin(model, each) for each in feeds)
        with pytest.raises(InputError, match="open pass"):
            mtp.propose(model, {0: 11}, [1])
        finish(first, feeds[0])
        first.commit([3])
        finish(second, feeds[1])
        second.commit([kept]) if kept else second.discard()
        assert_drafts(model, pair, IDS[: at + 3 + kept + 1])


def test_a_hybrids_snapshot_brings_the_heads_state_to_any_slot():
    model = empty(HYBRID)
    run(model, Feed(0, [*IDS[:26], 11], 8), kept=[26])
    state = saved(model, 0, 26)
    assert state[1].nbytes <= model.state_bytes(26)
    restore(model, 2, state, 26)
    assert_drafts(model, pair_of(HYBRID), IDS[:27], slot=2)


def test_after_a_cut_zeros_stand_for_the_hidden_state():
    model = empty(PAGED)
    run(model, Feed(0, IDS[:40], 0))
    restore(model, 1, saved(model, 0, 40), 17)
    model.seek(0, 17)
    assert_drafts(model, pair_of(PAGED), IDS[:18], slot=1, unknown=[17])
    run(model, Feed(0, IDS[17:22], 0))
    assert_drafts(model, pair_of(PAGED), IDS[:23], unknown=[17])


@pytest.mark.parametrize(
    ("position", "options"), [(None, {}), (5, {}), (5, {"kv_dtype": "int8"})], ids=str
)
def test_nan_in_the_head_drops_its_slots_drafts_and_is_not_saved(position, options):
    model = empty(HYBRID, **options)
    run(model, Feed(0, IDS[:32], 0), Feed(1, IDS[:32], 0))
    mtp.poison(model, 0, position=position)
    dropped, sound = mtp.propose(model, {0: IDS[32], 1: IDS[32]}, [3, 3])
    assert (dropped, len(sound)) == ([], 3)
    pages, snapshot = state = saved(model, 0, 32)
    assert all(model.is_finite(page, page=True) for page in pages)
    assert model.is_finite(snapshot, page=False)
    restore(model, 2, state, 32)
    assert len(mtp.propose(model, {2: IDS[32]}, [3])[0]) == 3
    rows = [run(model, Feed(slot, IDS[32:36], 4)) for slot in range(3)]
    np.testing.assert_array_equal(rows[0], rows[1])
    np.testing.assert_array_equal(rows[2], rows[1])


def test_nan_in_the_model_still_shows_in_what_is_saved():
    model = empty(PAGED)
    run(model, Feed(0, IDS[:16], 0))
    seeded.poison(model, 0, position=3)
    assert not model.is_finite(saved(model, 0, 16)[0][0], page=True)


def test_a_line_ends_before_its_first_draft_that_is_not_finite(monkeypatch):
    model, faults = empty(HYBRID), iter([0, -torch.inf, 0])
    whole = mtp.propose(model, {0: 11}, [3])
    head = model.parts[-1].mtp
    output = head.output
    spoilt = lambda rows: output(rows).index_fill(1, torch.tensor([0]), next(faults))  # noqa: E731
    monkeypatch.setattr(head, "output", spoilt)
    assert mtp.propose(model, {0: 11}, [3]) == [whole[0][:1]]


def shard(folder):
    """Two files, each with some of the head's tensors and some of the model's."""
    tensors = load_file(whole := folder / "model.safetensors")
    files = {name: f"part-{number % 2}.safetensors" for number, name in enumerate(tensors)}
    for file in set(files.values()):
        save_file({n: t for n, t in tensors.items() if files[n] == file}, folder / file)
    whole.unlink()
    index = {"metadata": {}, "weight_map": files}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))


def test_a_sharded_multimodal_checkpoint_with_stacked_experts(tmp_path):
    pair, folder = pair_of("qwen3.5-moe"), tmp_path / "model"
    pair.save(folder, tensors=pair.head_tensors(stacked_experts=True))
    weights, config = folder / "model.safetensors", folder / "config.json"
    tensors = load_file(weights).items()
    save_file({re.sub("^model", "model.language_model", n): t.clone() for n, t in tensors}, weights)
    text = json.loads(config.read_text())
    config.write_text(json.dumps({"model_type": "qwen3_5_moe", "text_config": text}))
    shard(folder)
    assert_has_head(load(folder), pair)


@pytest.mark.slow
@pytest.mark.parametrize("sharded", [False, True])
def test_a_hub_name_brings_its_head_and_then_works_offline(sharded, tmp_path, monkeypatch):
    def send_header(self, name, value):
        """The repository is there, so the real hub would miss only a file."""
        send(self, name, value.replace("RepoNotFound", "EntryNotFound"))

    send = BaseHTTPRequestHandler.send_header
    monkeypatch.setattr(BaseHTTPRequestHandler, "send_header", send_header)
    pair_of(HYBRID).save(folder := tmp_path / "model")
    if sharded:
        shard(folder)
    code = (
        "from tests.models.test_mtp import load, mtp;"
        "print(mtp.propose(load('owner/model'), {0: 11}, [3]))"
    )
    home = {"HF_HOME": str(tmp_path), "HF_HUB_CACHE": str(tmp_path), "HF_HUB_DISABLE_XET": "1"}
    with hub({"owner/model": {file.name: file.read_bytes() for file in folder.iterdir()}}) as url:
        for offline in "01":
            variables = os.environ | home | {"HF_ENDPOINT": url, "HF_HUB_OFFLINE": offline}
            found = subprocess.check_output([sys.executable, "-c", code], env=variables)
            assert json.loads(found) == [pair_of(HYBRID).draft_logits([11], 3).argmax(1).tolist()]


def test_a_head_of_tied_embeddings_in_16_bits(tmp_path):
    pair = mtp.seeded_pair(HYBRID, tie_word_embeddings=True)
    model = load(pair.save(tmp_path), dtype="bfloat16")
    run(model, Feed(0, IDS[:20], 0))
    found, expected = mtp.drafted_logits(model, 0, IDS[20], 1), pair.draft_logits(IDS[:21])
    assert np.linalg.norm(found - expected) < 0.1 * np.linalg.norm(expected)


@pytest.mark.parametrize("options", [{"spec": 1}, {"draft_model": "another"}], ids=str)
def test_a_head_that_is_not_wanted_is_not_read(options, monkeypatch):
    monkeypatch.delattr(mtp_weights, "read")
    assert load(mtp.folder(HYBRID), **options).mtp is None


@pytest.mark.parametrize("kind", [HYBRID, PAGED])
def test_a_config_that_names_a_stripped_head_runs_without_a_word(kind, tmp_path, caplog):
    assert load(pair_of(kind).save(tmp_path, tensors={})).mtp is None
    assert not logged(caplog)


@pytest.mark.parametrize(
    ("kind", "name", "said"),
    [
        (HYBRID, "mtp.fc.weight", "such as mtp.fc.weight"),
        (HYBRID, "mtp.layers.0.self_attn.q_proj.weight", "such as mtp.layers.0.self_attn.q_proj"),
        (PAGED, "model.layers.4.shared_head.norm.weight", "such as model.layers.4.shared_head"),
        (PAGED, "model.layers.4.mlp.experts.1.up_proj.weight", "experts"),
    ],
)
@pytest.mark.parametrize("fault", ["missing", "cut"])
def test_a_damaged_tensor_is_named(kind, name, said, fault):
    tensors = pair_of(kind).head_tensors()
    tensor = tensors.pop(name)
    tensors |= {name: tensor[:-1].clone()} if fault == "cut" else {}
    with pytest.raises(mtp_weights.UnfitHead, match=said):
        mtp_weights.modules_of(tensors, pair_of(kind).model)


def test_another_models_head_is_left_out_with_one_line(tmp_path, caplog):
    tensors = mtp.seeded_pair(HYBRID, hidden_size=32).head_tensors()
    assert load(pair_of(HYBRID).save(tmp_path, tensors=tensors)).mtp is None
    (line,) = logged(caplog)
    assert re.match("the model's MTP head is left out.* the shape that config.json gives", line)


def test_a_pool_of_a_given_size_counts_the_heads_planes():
    model = load(mtp.folder(HYBRID), context=None, kv_cache_mib=1)
    assert 2**20 <= model.pages * model.page_bytes <= 2**20 + 2 * model.page_bytes
    parts = pair_of(HYBRID).head, pair_of(HYBRID).model.lm_head
    assert model.mtp.weight_bytes == sum(w.nbytes for part in parts for w in part.parameters())


def test_a_model_that_fits_only_without_its_head_runs_so(monkeypatch, caplog):
    own, weights = empty(PAGED, mtp=False), sum(w.nbytes for w in pair_of(PAGED).head.parameters())
    needed = own.weight_bytes + own.pages * own.page_bytes
    monkeypatch.setattr(loading, "free_bytes", lambda _: (needed + weights / 2) / 0.9)
    assert load(mtp.folder(PAGED)).mtp is None
    (line,) = logged(caplog)
    assert "does not fit beside the model" in line


def crashing(*_):
    raise RuntimeError("no kernel for that")


@pytest.fixture
def as_on_a_gpu(monkeypatch):
    """The stage is tried at load, with plain operators for Triton's. The head gets the result."""
    twins = SimpleNamespace(**{name: getattr(plain, name) for name in trial.OPERATORS})
    for_head, assemble = SimpleNamespace(**vars(twins)), assembly.assemble_plain

    def tried(*arguments):
        runner = assemble(*arguments)
        monkeypatch.setattr(ops, "fused", twins, raising=False)
        trial.fuse(runner, runner.parts[-1], capture=False)
        monkeypatch.setattr(ops, "fused", for_head)
        return runner

    monkeypatch.setattr(assembly, "assemble_plain", tried)
    return for_head


def test_a_head_that_passes_its_trial_takes_the_stages_operators(as_on_a_gpu, caplog):
    model = load(mtp.folder(HYBRID))
    assert (
        model.parts[0].fused and model.parts[0].mtp.site.operators is model.parts[0].site.operators
    )
    assert_has_head(model, pair_of(HYBRID))
    assert not logged(caplog)


@pytest.mark.parametrize(
    ("broken", "fault", "said"),
    [
        ("attend", crashing, "attend was tried for it and Triton failed .*no kernel"),
        ("project", lambda *given: -plain.project(*given), "project .* results are wrong"),
        ("follow", crashing, r"it failed \(RuntimeError: no kernel for that\)"),
    ],
)
def test_a_head_that_fails_its_trial_leaves_the_model_as_if_it_had_none(
    broken, fault, said, as_on_a_gpu, monkeypatch, caplog
):
    without = load(mtp.folder(HYBRID), mtp=False)
    monkeypatch.setattr(Mtp if broken == "follow" else as_on_a_gpu, broken, fault)
    model = load(mtp.folder(HYBRID))
    (line,) = logged(caplog)
    assert re.match(f"the model's MTP head is left out.*{said}", line)
    assert (model.mtp, model.arithmetic) == (None, without.arithmetic)
    assert model.state_bytes(9) == without.state_bytes(9)
    np.testing.assert_array_equal(*(run(each, Feed(0, IDS, 4)) for each in (model, without)))


@pytest.mark.gpu
@pytest.mark.parametrize("kind", mtp.KINDS)
@pytest.mark.parametrize("place", [{"device": "cuda"}, {"layer_split": "cpu,cuda:0"}], ids=str)
def test_captured_drafts_are_the_references(kind, place):
    model = load(mtp.folder(kind), context=256, **place)
    assert model.mtp
    mtp.assert_windows_draft_as(pair_of(kind), model, windows=6)
    assert ("drafts", 4, 3) in model.parts[-1].stream.graphs
