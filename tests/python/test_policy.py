"""Placement by hand. Memory is ample here, so all that moves, moves by policy."""

import copy

import ebbtide
import pytest
import torch
import training
import transformers
from budgets import MIB
from ebbtide import Policy
from ebbtide._base.layers import find_layers, find_mlp
from ebbtide._pager.policy import PLANNED, optimizer_offload_bytes, place, priorities
from torch import nn
from training import LanguageModel, assert_same_as_resident, heavy_model, light_pass, tokens


def activations_under(**settings):
    paged = assert_same_as_resident(
        lambda: LanguageModel(depth=6, dropout=0.1), room_mib=1000, policy=Policy(**settings)
    )
    return paged.report.activations


@pytest.fixture(scope="module")
def everything():
    return activations_under(swap_layers="all")


def test_all_layers_leave_and_come_back(everything):
    assert everything.written_bytes > 0.85 * everything.total_bytes
    assert everything.read_bytes > 0  # backward takes what is still being written from memory


@pytest.mark.parametrize("count", [0, 2, 4])
def test_swap_layers(count, everything):
    written_bytes = activations_under(swap_layers=count).written_bytes
    assert written_bytes == pytest.approx(everything.written_bytes * count / 6, rel=0.05)


def test_swap_modules_and_smallest_tensor():
    # Each MLP saves its input, of 0.5 MiB, and two tensors of 2 MiB.
    calls = 6 * 3
    assert activations_under(swap_modules=["mlp"]).written_bytes == 4.5 * MIB * calls
    assert activations_under(swap_modules="mlp.down", swap_layers=3).written_bytes == MIB * calls
    large = activations_under(swap_layers="all", smallest_tensor="2MiB")
    assert large.written_bytes == 4 * MIB * calls


def test_recompute_layers(everything):
    recomputing = activations_under(swap_layers="all", recompute_layers=2)
    assert everything.total_bytes - recomputing.total_bytes == 4 * MIB * 2 * 3


def test_recomputing_with_paged_weights_stays_in_budget():
    policy = Policy(recompute_layers="all")
    report = assert_same_as_resident(heavy_model, light_pass, room_mib=40, policy=policy).report
    assert report.stray_overshoots == 0


@pytest.mark.parametrize("distance", [0, 1, 3])
def test_prefetch_layers(distance):
    with ebbtide.Session("100%") as session:
        model = LanguageModel(depth=6)
        session.attach(model, policy=Policy(swap_layers="all", prefetch_layers=distance))
        seen = []

        def note(module, args, output):
            output.register_hook(lambda _: seen.append(session.report().activations))

        with model.layers[4].attention.register_forward_hook(note):
            loss = model(tokens())
        while (saved := session.report().activations).disk_bytes < saved.written_bytes:
            with torch.no_grad():
                model(tokens(1, 2))  # its hooks release what has been written meanwhile
        loss.backward()
    layer_bytes = session.report().activations.written_bytes / 6
    assert seen[0].read_bytes / layer_bytes == pytest.approx(2 + distance, abs=0.25)


@pytest.mark.parametrize(("setting", "wanted_mib"), [(0, 0), ("50MiB", 50), ("all", 134)])
def test_optimizer_offload_is_exact_to_a_chunk_and_survives_loading(setting, wanted_mib):
    with ebbtide.Session("100%") as session:
        model = heavy_model()
        optimizer = ebbtide.AdamW(model.parameters())
        session.attach(model, optimizer, policy=Policy(optimizer_offload=setting))
        for step in range(5):
            before = session.report().optimizer_state.written_bytes
            light_pass(model, step)
            training.update(model, optimizer)
            if step == 1:
                optimizer.load_state_dict(copy.deepcopy(optimizer.state_dict()))
        light_pass(model, 5)
        state = session.report().optimizer_state
    assert state.written_bytes - before >= wanted_mib * MIB - 2 * MIB
    assert state.peak_disk_bytes == pytest.approx(wanted_mib * MIB, abs=2 * MIB)


def test_one_offload_size_for_each_stage():
    sizes = ["1GiB", "all", 0]
    got = [
        optimizer_offload_bytes(Policy(optimizer_offload=sizes, stage=stage, stages=3))
        for stage in range(3)
    ]
    assert got == [1 << 30, PLANNED - 1, 0]


def test_priorities_interleave_the_chunks():
    """Of the global layers 0-3 and 8-11, three swapped ones are 0, 1 and 8."""
    assert priorities(Policy(stages=2, chunks=2), 8) == [0, 2, 4, 6, 1, 3, 5, 7]


def test_a_noop_layer_uses_up_a_priority():
    assert priorities(Policy(noop_layers=[0, 3]), 3) == [1, 2, 4]
    last_stage = Policy(stage=1, stages=2, chunks=2, noop_layers=[0, 15])
    assert priorities(last_stage, 7) == [0, 2, 4, 6, 1, 3, 5]


@pytest.mark.parametrize(
    ("settings", "error", "words"),
    [
        ({"swap_layers": -1}, ValueError, "swap_layers"),
        ({"swap_layers": "some"}, TypeError, "swap_layers"),
        ({"swap_modules": [3]}, TypeError, "swap_modules"),
        ({"swap_modules": ["atten"]}, ValueError, "no layer has a submodule 'atten'"),
        ({"noop_layers": [40]}, ValueError, "noop_layers"),
        ({"chunks": 5, "swap_layers": 1}, ValueError, "equal chunk"),
        ({"stage": 2, "stages": 2}, ValueError, "stage"),
        ({"optimizer_offload": [1, 2]}, ValueError, "one for each"),
        ({"optimizer_offload": "most"}, ValueError, "optimizer_offload"),
    ],
)
def test_a_bad_policy_is_named(settings, error, words):
    with ebbtide.Session("100%") as session, pytest.raises(error, match=words):
        session.attach(LanguageModel(), policy=Policy(**settings))


def test_layers_and_mlps_are_found_by_structure():
    sizes = {"num_hidden_layers": 3, "hidden_size": 32, "num_attention_heads": 4}
    with torch.device("meta"):
        for config in (
            transformers.GPT2Config(**sizes),
            transformers.LlamaConfig(**sizes, num_key_value_heads=2, head_dim=16),
            transformers.Phi3Config(**sizes, pad_token_id=0),
            transformers.MixtralConfig(**sizes, num_key_value_heads=2),
        ):
            layers = find_layers(transformers.AutoModelForCausalLM.from_config(config))
            assert len(layers) == 3
            assert find_mlp(layers[0]) is layers[0].mlp
        sparse = nn.Sequential(training.Attention(32), ebbtide.moe.MoELayer(32, 24, 4, 2))
        assert find_mlp(sparse) is sparse[1]
        both = nn.Transformer(32, 4, 2, 3, batch_first=True)
    assert find_layers(both) == [*both.encoder.layers, *both.decoder.layers]
    with pytest.raises(ValueError, match="recompute_modules"):
        place(Policy(recompute_layers=1), [both])
