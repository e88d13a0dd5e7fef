"""A key that bears on the result is honoured, warned of or refused, in every family."""

import json
import warnings

import numpy as np
import pytest
from made_checkpoints import expected_output, hidden_states, make_config, make_tensors, write_checkpoint

import moe_hal as mh
from moe_hal._models.families import identify
from moe_hal._models.settings import settings_of
from moe_hal._models.table import ROWS
from moe_hal.testing import assert_close

pytest.importorskip("safetensors")

SIZES = {"hidden_size": 64, "num_hidden_layers": 8, "vocab_size": 50}


def least_config(family):
    """With just the keys that have no default."""
    required = [setting for setting in vars(family).values() if getattr(setting, "default", 0) is None]
    values = {setting.names[0]: 2 if setting is family.top_k else 32 for setting in required}
    return {"model_type": family.model_types[0], **SIZES, **values}


def outcome(config):
    """The settings, or the text of the warnings or of the error."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        try:
            settings = settings_of(*identify(config), 5)
        except ValueError as error:
            return str(error)
    return " ".join(str(warning.message) for warning in caught) or settings


# Two values for each key, which cannot both describe one layer.
RIVALS = {
    "scoring_func": ("softmax", "sigmoid"),
    "score_function": ("softmax", "sigmoid"),
    "moe_router_activation": ("softmax", "sigmoid"),
    "topk_method": ("greedy", "noaux_tc"),
    "norm_topk_prob": (True, False),
    "norm_expert_weight": (True, False),
    "routed_scaling_factor": (1.0, 2.5),
    "moe_router_scaling_factor": (1.0, 2.5),
    "use_routing_bias": (True, False),
    "use_expert_bias": (True, False),
    "moe_use_aux_free": (True, False),
    "moe_norm_min": (1e-12, 0.5),
    "num_experts_per_tok": (2, 3),
    "experts_per_token": (2, 3),
    "moe_k": (2, 3),
    "num_experts": (32, 64),
    "num_local_experts": (32, 64),
    "moe_intermediate_size": (32, 64),
    "n_shared_experts": (0, 1),
    "shared_expert_intermediate_size": (0, 32),
    "shared_intermediate_size": (0, 32),
    "moe_latent_size": (0, 16),
    "num_hash_layers": (0, 6),
    "hidden_act": ("silu", "gelu"),
    "hidden_activation": ("silu", "gelu"),
    "swiglu_limit": (7.0, 10.0),
    "swiglu_limits": ([0] * 8, [7] * 8),
    "swiglu_alpha": (1.0, 1.702),
    "moe_group_experts": (False, True),
    "router_logit_softcapping": (None, 30.0),
    "zero_expert_num": (0, 8),
}


@pytest.mark.parametrize("family", ROWS, ids=lambda family: family.model_types[0])
def test_no_key_is_silently_ignored(family):
    config = least_config(family)
    assert not isinstance(outcome(config), str)
    grouped = config | ({"topk_method": "group_limited_greedy"} if family.model_types == ("deepseek_v2",) else {})
    pairs = {key: [config | {key: value} for value in values] for key, values in RIVALS.items()}
    pairs["n_group"] = [grouped | {"n_group": count, "topk_group": 1} for count in (1, 4)]
    for key in pairs.keys() - set(family.unrelated):
        first, second = map(outcome, pairs[key])
        complaints = [each for each in (first, second) if isinstance(each, str)]
        assert all(key in text for text in complaints) and (complaints or first != second), key


@pytest.mark.parametrize(
    ("model_type", "scoring_func", "weights"),
    [("minimax_m2", "softmax", [0.5196, 0.4804]), ("qwen3_moe", "sigmoid", [0.7311, 0.2689])],
)
def test_a_score_function_that_is_not_the_familys(model_type, scoring_func, weights):
    config = {"model_type": model_type, "num_experts_per_tok": 2, "norm_topk_prob": True, "scoring_func": scoring_func}
    with pytest.warns(UserWarning, match=f"scoring_func is '{scoring_func}' in the config, but this {model_type}"):
        router = mh.RouterConfig.from_model_config(config)
    np.testing.assert_allclose(mh.route(np.float32([[0, 1, 2, 3]]), router).weights[0], weights, atol=1e-4)


@pytest.mark.parametrize(
    ("config", "message"),
    [
        (make_config(mlp_bias=True), "mlp_bias is True"),
        (make_config(swiglu_limit=10), "swiglu_limit is 10"),
        (make_config(normTopkProb=False), "normTopkProb is False .* spelled norm_topk_prob"),
        (make_config(moe_temperature=2), "moe_temperature is 2 .* not known"),
        ({"n_group": 8, "text_config": make_config()}, "n_group is 8 .* its text_config has 4"),
        ('{"n_group": 8, ' + json.dumps(make_config())[1:], "gives n_group twice, as 8 and 4"),
    ],
    ids=["bias", "limit", "misspelled", "unknown", "outer", "twice"],
)
def test_loading_warns_once_and_follows_the_family(tmp_path, config, message):
    (write_checkpoint(tmp_path) / "config.json").write_text(config if isinstance(config, str) else json.dumps(config))
    with pytest.warns(UserWarning, match=message) as caught:
        layer = mh.MoELayer.from_pretrained(tmp_path, 1)
    assert len(caught) == 1
    assert_close(layer(hidden_states()), expected_output(make_tensors(), hidden_states()))


def test_keys_of_training_and_of_other_parts_pass_in_silence():
    others = {"router_aux_loss_coef": 0.01, "router_jitter_noise": 0.1, "output_router_logits": True, "ep_size": 8}
    others |= {"index_topk": 2048, "top_k": 50, "moe_router_dtype": "float32", "moe_shared_expert_overlap": True}
    assert outcome(make_config(**others)) == outcome(make_config())


@pytest.mark.parametrize(
    "keys",
    [
        {"moe_layer_freq": 2},
        {"moe_layer_freq": [0, 0, 1]},
        {"mlp_layer_types": ["dense", "dense", "sparse"]},
        {"moe_layers_enum": "2"},
        {"mlp_only_layers": [1]},
        {"num_dense_layers": 2},
    ],
    ids=str,
)
def test_every_way_of_calling_a_layer_dense(tmp_path, keys):
    with pytest.raises(ValueError, match=r"layer 1 is dense; expected one of this model's MoE layers: 2$"):
        mh.MoELayer.from_pretrained(write_checkpoint(tmp_path, make_config(**keys)), 1)


def test_per_layer_config(tmp_path):
    config = make_config(per_layer_config={"01": {"num_experts_per_tok": 3}, "02": {"skip": ["mlp"]}})
    assert mh.MoELayer.from_pretrained(write_checkpoint(tmp_path, config), 1).config.top_k == 3
    with pytest.raises(ValueError, match=r"has layer 2 skip \['mlp'\]"):
        mh.MoELayer.from_pretrained(tmp_path, 2)


@pytest.mark.parametrize("name", ["gate.bias", "shared_experts.extra.weight"])
def test_a_tensor_that_the_family_has_no_use_for(tmp_path, name):
    write_checkpoint(tmp_path, tensors=make_tensors() | {name: np.ones(8, "float32")})
    with pytest.raises(ValueError, match=f"{name}, which its config gives no use for"):
        mh.MoELayer.from_pretrained(tmp_path, 1)


def test_an_unknown_model_is_refused_with_the_other_ways_to_run_it(tmp_path):
    write_checkpoint(tmp_path, make_config(model_type="deepseek_v9"))
    with pytest.raises(ValueError, match=r"'deepseek_v9'.* by hand, as MoELayer\(.* experts_implementation='moe_hal'"):
        mh.MoELayer.from_pretrained(tmp_path, 1)
