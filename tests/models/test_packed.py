"""Packed matrices hold their terms exactly, and a model of them computes as its unpacked copy."""

import copy
from contextlib import nullcontext
from functools import partial

import pytest
import torch
import transformers
from torch import nn

from strata.config import Config
from strata.errors import ModelError
from strata.models.protocol import Feed
from strata.models.pytorch import checkpoint
from strata.models.pytorch.assembly import FUSIONS, Plan, assemble_plain
from strata.models.pytorch.devices import Share
from strata.models.pytorch.experts import Experts
from strata.models.pytorch.linear import Linear
from strata.models.pytorch.placement import Placement, layout_for
from strata.models.pytorch.quant import filling, samples
from strata.models.pytorch.quant.filling import fill, put
from strata.models.pytorch.quant.layouts import Matrix, join, look_up, pack, parts_of, stack
from strata.models.pytorch.structure import weight_bytes
from strata.models.pytorch.survey import Survey
from tests.support import seeded

E2M1 = [0, 0.5, 1, 1.5, 2, 3, 4, 6]
FILE_BITS = {"Q8_0": 8.5, "Q4_0": 4.5, "Q5_0": 5.5, "Q2_K": 2.625, "Q3_K": 3.4375, "Q4_K": 4.5}
FILE_BITS |= {"Q5_K": 5.5, "Q6_K": 6.5625, "IQ3_XXS": 3.0625, "IQ3_S": 3.4375, "IQ4_NL": 4.5}
FILE_BITS |= {"IQ4_XS": 4.25, "MXFP4": 4.25, "NVFP4": 4.5, "FP8": 8, "AWQ": 4 + 20 / 128}
FILE_BITS |= {"GPTQ, act-order": 4 + 20 / 64, "W8A16": 8}


def by_the_formula(terms, inputs):
    def spread(name, sharing=None):
        if not torch.is_tensor(given := terms.get(name, 1 if "block" in name else 0)):
            return given
        sharing = sharing or inputs // given.shape[-1]
        return given.float().repeat_interleave(sharing, -1)[..., :inputs]

    codes, group = terms["codes"], terms["group"]
    values = codes.float()
    if terms["values"] == "e2m1":
        values = torch.tensor([*E2M1, *(-each for each in E2M1)])[codes.long()]
    elif terms["values"] == "e4m3":
        values = codes.view(torch.float8_e4m3fn).float()
    elif "table" in terms:
        values = torch.tensor(terms["table"]).view(2 ** terms["bits"], -1)[codes.long()].flatten(-2)
        values = values * (1.0 - 2.0 * spread("signs"))
    weights = spread("block_scales") * spread("scales", group) * (values - spread("zero", group))
    weights -= spread("block_mins") * spread("mins")
    if "columns" in terms:
        return weights.gather(-1, terms["columns"].argsort()[..., None, :].expand(weights.shape))
    return weights


@pytest.mark.parametrize("name", samples.FORMATS)
def test_a_matrix_unpacks_to_its_terms(name):
    whole_blocks = samples.FORMATS[name].get("block")
    for shape in (5, 512), (2, 3, 256 if whole_blocks else 160):
        terms = samples.terms(name, shape)
        packed, expected = pack(**terms), by_the_formula(terms, shape[-1])
        assert torch.equal(packed.unpack(), expected)
        assert 0.3 < expected.std() * shape[-1] ** 0.5 < 3
    assert torch.equal(packed.expert(1).unpack(), expected[1])
    assert torch.equal(stack([packed.expert(1), packed.expert(0)]).unpack(), expected.flip(0))
    ids = torch.tensor([[2, 0, 2]])
    assert torch.equal(look_up(packed.expert(0), ids), expected[0][ids])


@pytest.mark.parametrize("name", samples.FORMATS)
def test_a_matrix_is_little_larger_than_in_its_file_and_its_meta_form_as_large(name):
    terms = samples.terms(name, (256, 1024))
    size = pack(**terms).nbytes
    assert 1 <= size / (256 * 1024 * FILE_BITS[name] / 8) <= 1.12
    on_meta = {key: x.to("meta") if torch.is_tensor(x) else x for key, x in terms.items()}
    assert pack(**on_meta).nbytes == size


@pytest.mark.parametrize("name", samples.FORMATS)
def test_nan_in_one_input_reaches_every_output_of_its_row_alone(name):
    rows = torch.ones(2, 256)
    rows[1, 77] = torch.nan
    products = Linear(samples.seeded(name, (8, 256), torch.float32))(rows)
    assert products[0].isfinite().all() and products[1].isnan().all()


def test_every_fp8_code_has_its_value():
    codes = torch.tensor([[code for code in range(256) if code & 127 != 127]], dtype=torch.uint8)
    packed = pack(codes, torch.ones(1, 1), bits=8, values="e4m3")
    assert torch.equal(packed.unpack(), codes.view(torch.float8_e4m3fn).float())


def test_layers_of_different_formats_join_in_any_order():
    parts = [nn.Linear(256, outputs, bias=outputs == 4) for outputs in (8, 4, 6, 2)]
    for part, name in zip(parts, ("Q4_K", "Q4_K", "Q6_K"), strict=False):
        put(part, "weight", samples.seeded(name, part.weight.shape, torch.float32))
    order = torch.tensor([0, 2, 4, 6, *range(8, 20), 7, 5, 3, 1])
    rows = torch.randn(3, 256)
    joined = Linear.of(*parts, order=order)
    assert [part.shape[0] for part in parts_of(joined.weight)] == [8, 6, 2, 4]
    torch.testing.assert_close(joined(rows), torch.cat([p(rows) for p in parts], 1)[:, order])


def test_columns_in_different_orders_stay_apart():
    first, second = (samples.seeded("GPTQ, act-order", (n, 128), torch.float32) for n in (2, 3))
    joined = join([first, first, second])
    assert len(parts_of(joined)) == 2
    assert torch.equal(joined.unpack(), torch.cat([m.unpack() for m in (first, first, second)]))


@pytest.mark.parametrize("name", ["Q4_K", "IQ4_XS", "GPTQ, act-order"])
def test_compacted_matrices_keep_their_values_and_are_freed_by_a_join(name, monkeypatch):
    monkeypatch.setattr(filling, "_UNPOOLED", ())
    monkeypatch.setattr(filling.platform, "aside", lambda _: nullcontext())
    read = partial(samples.seeded, name, (64, 1024), torch.float32)
    joined = join([filling._compactly(read, torch.device("cpu")) for _ in range(2)])
    assert torch.equal(joined.unpack(), read().unpack().repeat(2, 1))
    assert (
        sum(each.untyped_storage().nbytes() for each in joined.parameters()) < 1.01 * joined.nbytes
    )


def packed_copy(model):
    """Sources in several formats. The model is given what they unpack to."""
    sources, names = {}, ("Q4_0", "Q8_0", "MXFP4")
    for number, (name, weight) in enumerate(model.state_dict().items()):
        module = model.get_submodule(name.rpartition(".")[0])
        if name == "lm_head.weight" and model.config.tie_word_embeddings:
            continue
        is_experts = Experts.fits(module) and weight.ndim == 3
        if is_experts or (weight.ndim == 2 and name.endswith("weight")):
            rows = weight.mT if is_experts and module.is_transposed else weight
            weight = samples.seeded(names[number % 3], rows.shape, torch.float32)
            rows.copy_(weight.unpack())
        sources[name] = lambda device, weight=weight: copy.deepcopy(weight).to(device)
    return sources


def outline_of(folder):
    options = Config(model=str(folder))
    return checkpoint.outline(checkpoint.read_config(options), options, torch.float32)


@pytest.mark.parametrize("kind", ["llama", "hybrid", "mla", "gpt-oss", "gemma2"])
def test_a_packed_model_gives_the_logits_of_its_unpacked_copy(kind, tmp_path):
    folder = seeded.write(kind, tmp_path)
    model = transformers.AutoModelForCausalLM.from_pretrained(folder).requires_grad_(False)
    sources, ids = packed_copy(model), list(range(3, 12))
    expected = model(torch.tensor([ids])).logits[0, -4:]
    planned = fill(outline_of(folder), sources, {"": "meta"}, origin=kind)
    packed = fill(outline_of(folder), sources, {"": "cpu"}, origin=kind)
    assert weight_bytes(planned) == weight_bytes(packed) < weight_bytes(model) / 2
    assert isinstance(packed.lm_head.weight, Matrix)
    cpu, layers, options = torch.device("cpu"), model.config.num_hidden_layers, Config(slots=1)
    layout = layout_for([Share(cpu)] * 2, 32, options)
    placement = Placement([(cpu, range(1)), (cpu, range(1, layers))], 32, 32, layout)
    runner = assemble_plain(packed, Plan(Survey(planned), frozenset(FUSIONS)), placement, options)
    found = runner.begin([Feed(0, ids, 4, (0, 1))]).finish(lambda *_: None)
    torch.testing.assert_close(found, expected, atol=2e-4, rtol=0)


def test_a_missing_or_misshapen_tensor_is_named(tmp_path):
    folder = seeded.write("llama", tmp_path)
    sources = packed_copy(transformers.AutoModelForCausalLM.from_pretrained(folder))
    name = "model.layers.0.mlp.up_proj.weight"
    sources[name] = lambda device: samples.seeded("Q4_0", (3, 32), torch.float32)
    with pytest.raises(ModelError, match=rf"x.gguf does not match .* {name} is \[3, 32\], not"):
        fill(outline_of(folder), sources, {"": "meta"}, origin="x.gguf")
    del sources[name]
    with pytest.raises(ModelError, match=f"x.gguf lacks 1 of its tensors, such as {name}"):
        fill(outline_of(folder), sources, {"": "meta"}, origin="x.gguf")
