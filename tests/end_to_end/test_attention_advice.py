"""Following the advice to fuse attention keeps the model as it is, or the advice says otherwise."""

import re

import jax
import numpy as np
import pytest

import nnxprof
from nnxprof.processing.findings import unfused_attention
from nnxprof.processing.hardware.chips import typical
from support import attentions, compilers, h200
from support.plans import save_corpus_plan

# Each thing that the advice can say, by the words that say it.
WORDS = {
    "causal": "is_causal=True",
    "mask": "`mask=`",
    "bias": "`bias=`",
    "scale": "`scale=",
    "unscaled": "drop the factor",
    "scaled-bias": "the sign and the scale",
    "cap": "cannot cap",
    "dropout": "no dropout",
    "no-gradient": "stop_gradient",
    "other": "something else",
}
EXPECTED = {
    "": "plain",
    "causal": "causal future added keys_first carried grouped",
    "causal unscaled": "linen equinox",
    "causal bias": "alibi",
    "mask": "numpy_hole padding prefix upper shifted window skipping rounded one_head "
    "causal_padded keys_first_upper batch pooled flipping two_in_one",
    "bias": "gentle padded_queries",
    "bias scale": "t5",
    "bias scaled-bias scale": "late_scale",
    "scale": "scaled temperature",
    "unscaled": "scaled_queries",
    "unscaled scale": "scaled_twice",
    "dropout": "dropout",
    "mask other": "zero_fill",
    "mask cap other": "capped_mask",
    "other": "masked_after",
    "other scale": "clipped over_queries",
}


@pytest.fixture(scope="module")
def plans(tmp_path_factory):
    compilers.require("gpu")
    folder = tmp_path_factory.mktemp("attention")
    compilers.run(attentions.__file__, folder)
    return {path.name: nnxprof.load(path) for path in folder.iterdir()}


@pytest.fixture(scope="module")
def advice(plans):
    """A report lists only its 8 largest findings, so each layer's is worded here."""
    (program,) = plans["every_layer"]._data.programs
    rows = {row.path.partition("/")[0]: row for row in unfused_attention.layers.of(program)}
    return lambda name, backend="gpu": rows[name].advice(typical(backend), trains=False)


def said(message):
    return {name for name, words in WORDS.items() if words in message}


def message_of(profile):
    (message,) = (x.message for x in profile.findings if x.code == "unfused-attention")
    return message


@pytest.mark.parametrize(
    ("name", "expected"), [(name, x) for x, names in EXPECTED.items() for name in names.split()]
)
def test_the_advice_names_all_that_the_layer_does_and_no_more(advice, name, expected):
    assert said(advice(name)) == set(expected.split())


def test_a_numpy_mask_is_causal_if_the_program_holds_its_values(advice):
    """Newer JAX passes it as an argument."""
    assert said(advice("numpy")) == {"causal" if jax.__version_info__ < (0, 11) else "mask"}


@pytest.mark.parametrize("name", attentions.LAYERS)
def test_following_the_advice_to_the_letter_gives_the_same_result(advice, name):
    layer, message = attentions.LAYERS[name], advice(name)
    rng = np.random.default_rng(0)
    q, k, v, given = attentions.arguments(lambda shape: rng.standard_normal(shape, np.float32))
    options = {"is_causal": "is_causal=True" in message}
    for option in ("mask", "bias"):
        if f"`{option}=`" in message:
            array = getattr(layer, option)(*attentions.positions(), given)
            options[option] = np.broadcast_to(array, given.shape)
    if scale := re.search(r"`scale=([\d.]+)`", message):
        options["scale"] = float(scale[1])
    dropped = re.search(r"drop the factor of ([\d.]+)", message)
    queries = q * layer.query_scale / (float(dropped[1]) if dropped else 1)

    fused = jax.nn.dot_product_attention(queries, k, v, **options)

    np.testing.assert_allclose(fused, layer(q, k, v, given), atol=1e-4)


def test_a_scale_that_is_not_a_constant_gets_no_number_of_its_own(advice):
    assert "scale that the layer has on the queries, and pass `scale=1.0`" in advice("temperature")


def test_layers_that_share_a_finding_are_causal_only_if_each_is(plans):
    message = message_of(plans["alternating"])

    assert "3 layers" in message
    assert said(message) == {"mask"}


def test_a_causal_mask_is_found_through_vmap_scan_and_remat(plans):
    assert said(message_of(plans["one_example_at_a_time"])) == {"causal"}


def test_a_gradient_that_stops_at_the_scores_stays_stopped(plans):
    assert said(message_of(plans["stopped"])) == {"no-gradient"}


@pytest.mark.parametrize("model", ["transformer", "fsdp", "experts"])
def test_the_h200s_causal_attention_is_called_causal(model):
    assert said(message_of(h200.recorded(f"{model}.warm"))) == {"causal"}


def test_a_scale_that_cublas_applies_is_found(tmp_path):
    plan = nnxprof.load(save_corpus_plan("h100-cublas.fsdp", tmp_path))

    assert said(message_of(plan)) == {"causal"}


@pytest.mark.parametrize("name", ["v5e.fsdp", "v6e.transformer", "tpu7x.tensor"])
def test_splash_attention_is_given_the_mask_and_the_scale(name, tmp_path):
    """These sequences are too short for the finding to be listed."""
    (program,) = nnxprof.load(save_corpus_plan(name, tmp_path))._data.programs
    layer, *_ = unfused_attention.layers.of(program)

    assert layer.advice(typical("tpu"), trains=True).endswith(
        "with a `CausalMask` in place of the causal mask. It does not scale the scores, so scale "
        f"the queries, by {128**-0.5:.6g} in all. That changes the rounding."
    )


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("window", "whole mask"),
        ("t5", "a bias needs another kernel"),
        ("capped_mask", "attn_logits_soft_cap"),
        ("dropout", "no dropout"),
        ("clipped", "something else"),
        ("temperature", "any scale that the layer has"),
    ],
)
def test_the_advice_for_a_tpu_leaves_nothing_out(advice, name, words):
    assert words in advice(name, "tpu")
    assert "CausalMask" not in advice(name, "tpu")
