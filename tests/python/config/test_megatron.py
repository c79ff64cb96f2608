import argparse
import functools
import re
import time
from pathlib import Path

import ebbtide
import pytest
from ebbtide import Policy
from ebbtide._config import megatron
from ebbtide._pager.policy import priorities
from hypothesis import given, settings
from hypothesis import strategies as st
from training import LanguageModel, train

SCRIPT = (Path(__file__).parents[1] / "data" / "megatron.sh").read_text()
LINE = (
    "--num-layers 16 --pipeline-model-parallel-size 2 --num-layers-per-virtual-pipeline-stage 4 "
    "--noop-layers 0,15 --hidden-size 4096 --swap-attention "
    "--swap-modules input_layernorm,self_attention --recompute-method block "
    "--recompute-num-layers 3 --virtual-optimizer all 1.5 --bf16"
)
POLICY = Policy(
    swap_layers=6,
    swap_modules=["input_layernorm", "self_attention"],
    recompute_layers=6,
    noop_layers=[0, 15],
    optimizer_mode="virtual",
    optimizer_offload=("all", 3 << 29),
    stage=1,
    stages=2,
    chunks=2,
)
# P = 2, V = 2, Lc = 4 and Lp = 8.
PIPELINE = LINE.partition(" --noop-layers")[0]
seeded = settings(derandomize=True, deadline=None, database=None, max_examples=100)

FORMS = {
    "line": LINE,
    "list": ["pretrain_gpt.py", *LINE.split()],
    "script": SCRIPT,
    "script from Windows": "\ufeff" + SCRIPT.replace("\n", "\r\n"),
    "blanks after backslashes": SCRIPT.replace("\\\n", "\\ \t\n"),
    "an option a line": LINE.replace(" --", "  # a remark\n--").replace(" 1.5", "\n1.5"),
    "a line remarked out": LINE.replace(" --bf16", " \\\n # --moe-zero-memory level0 \\\n --bf16"),
    "a hash inside a word": LINE.replace("4096", "run#2"),
    "quoted syntax": LINE.replace("4096", "'a|b (c); #2'"),
    "with an equals sign": LINE.replace("--noop-layers 0,15", "--noop_layers=15,0"),
    "full granularity": f"{LINE} --recompute-granularity full",
    "given twice": f"--recompute-num-layers 1 {LINE}",
    "namespace": argparse.Namespace(
        num_layers=16,
        pipeline_model_parallel_size=2,
        num_layers_per_virtual_pipeline_stage=4,
        virtual_pipeline_model_parallel_size=2,
        noop_layers={0, 15},
        hidden_size=4096,
        swap_attention=True,
        swap_modules="input_layernorm,self_attention",
        recompute_method="block",
        recompute_num_layers=3,
        enable_recompute_layers_per_pp_rank=False,
        virtual_optimizer=[65.0, 1.5],
        moe_zero_memory="disable",
        moe_zero_memory_num_layers=None,
        lora_target_modules=[],
        bf16=True,
    ),
}


@pytest.mark.parametrize("args", FORMS.values(), ids=FORMS)
def test_every_form_gives_the_same(args):
    translation = megatron.translate(args, 1)
    assert translation.policy == POLICY
    assert translation.unused == ["--hidden-size", "--bf16"]


@pytest.mark.parametrize(
    ("options", "swapped", "recomputed"),
    [
        ("", 8, 0),
        ("--recompute-num-layers 1", 8, 2),
        ("--recompute-num-layers 4", 8, 8),
        ("--recompute-num-layers 5", 8, 8),
        ("--recompute-num-layers 3 --recompute-method block", 6, 6),
        ("--recompute-num-layers 1 --recompute-method uniform", 8, 8),
        ("--recompute-num-layers 5 --enable-recompute-layers-per-pp-rank", 8, 5),
        ("--recompute-num-layers 9 --enable-recompute-layers-per-pp-rank", 8, 8),
    ],
)
def test_the_counts_of_layers(options, swapped, recomputed):
    policy = megatron.translate(f"{PIPELINE} --swap-attention {options}", 0).policy
    assert (policy.swap_layers, policy.recompute_layers) == (swapped, recomputed)


@pytest.mark.parametrize(
    ("options", "recomputed", "unused"),
    [
        ("--recompute-method uniform", 0, ["--recompute-method", "--recompute-modules core_attn"]),
        ("--recompute-modules mlp", 8, []),
        ("--recompute-modules layernorm moe", 8, ["--recompute-modules layernorm"]),
        (
            "--recompute-modules mlp --num-experts 4",
            0,
            ["--num-experts", "--recompute-modules mlp"],
        ),
        ("--moe-layer-recompute", 8, ["--recompute-modules core_attn"]),
    ],
)
@pytest.mark.parametrize("switch", ["--recompute-granularity selective", "--recompute-activations"])
def test_selective_recomputation_goes_by_the_modules(switch, options, recomputed, unused):
    translation = megatron.translate(f"--num-layers 8 {switch} {options}", 0)
    assert (translation.policy.recompute_layers, translation.unused) == (recomputed, unused)


@pytest.mark.parametrize(("stage", "layers"), [(0, 5), (1, 6), (3, 5)])
def test_the_embedding_and_the_loss_may_count_as_layers(stage, layers):
    args = (
        "--num-layers 22 --pipeline-model-parallel-size 4 --swap-attention "
        "--account-for-embedding-in-pipeline-split --account-for-loss-in-pipeline-split"
    )
    assert megatron.translate(args, stage).policy == Policy(swap_layers=6, stage=stage, stages=4)
    policy = megatron.translate(f"{args} --num-layers-per-virtual-pipeline-stage 2", stage).policy
    assert (policy.stages, policy.chunks, policy.swap_layers) == (4, 3, 6)
    assert len(priorities(policy, layers)) == layers
    assert megatron.translate(f"{args} --noop-layers 3", stage).policy.noop_layers == (0, 4, 23)


def test_three_layers_of_an_interleaved_stage_are_0_1_and_8():
    options = "--swap-attention --recompute-method block --recompute-num-layers 3"
    policy = megatron.translate(
        f"{PIPELINE} {options} --enable-recompute-layers-per-pp-rank", 0
    ).policy
    ranked = zip([0, 1, 2, 3, 8, 9, 10, 11], priorities(policy, 8), strict=True)
    assert [layer for layer, priority in ranked if priority < policy.swap_layers] == [0, 1, 8]


@pytest.mark.parametrize(
    ("args", "policy", "unused"),
    [
        ("", {}, []),
        ("--swap-attention", {"swap_layers": "all"}, []),
        ("--swap-modules mlp", {}, ["--swap-modules"]),
        ("--recompute-num-layers 2", {"recompute_layers": 2}, []),
        (
            "--recompute-method uniform --recompute-num-layers 1",
            {"recompute_layers": "all"},
            ["--recompute-num-layers"],
        ),
        ("--virtual-optimizer 0", {"optimizer_mode": "virtual", "optimizer_offload": 0}, []),
        ("--moe-zero-memory level1", {"moe_memory_level": 1}, []),
        (
            "--moe-zero-memory level1 --moe-zero-memory-num-layers 2",
            {"moe_memory_level": 1, "moe_memory_layers": 2},
            [],
        ),
        (
            "--moe-zero-memory level0 --moe-zero-memory-num-layers 2",
            {"moe_memory_level": 0},
            ["--moe-zero-memory-num-layers"],
        ),
        ("--num-virtual-stages-per-pipeline-rank 3", {"chunks": 3}, []),
        (
            "--pipeline-model-parallel-size 2 --pipeline-model-parallel-layout 'Et|(tt|)*4,t*2L' "
            "--num-layers 11 --recompute-num-layers 1",
            {"stages": 2, "chunks": 3, "recompute_layers": 3},
            [],
        ),
        (
            "--swap-attention --num-layers 8 --pipeline-model-parallel-size 2 --num-layer-list 6,2",
            {"swap_layers": "all", "stages": 2},
            ["--num-layer-list"],
        ),
        (
            argparse.Namespace(
                swap_attention=True, swap_modules="input_norm,self_attention,post_attention_norm"
            ),
            {"swap_layers": "all"},
            [],
        ),
    ],
)
def test_each_option(args, policy, unused):
    translation = megatron.translate(args, 0)
    assert (translation.policy, translation.unused) == (Policy(**policy), unused)


@pytest.mark.parametrize(
    ("args", "message"),
    [
        ("--pipeline-model-parallel-size 2", "say with stage= which"),
        ("--recompute-num-layers", "--recompute-num-layers needs a value"),
        ("--recompute-num-layers -1", "--recompute-num-layers must be a whole number"),
        ("--recompute-num-layers 1,5", "--recompute-num-layers takes one value"),
        ("--recompute-method block", "needs --recompute-num-layers"),
        ("--recompute-method full", "--recompute-method must be one of block, uniform"),
        ("--virtual-optimizer 1 2", "--virtual-optimizer has the values ['1', '2']"),
        ("--virtual-optimizer 1,5", "--virtual-optimizer is ambiguous"),
        ("--virtual-optimizer most", "--virtual-optimizer takes 'all' or a number of GiB"),
        ("--num-layers 4 --noop-layers 4", "--noop-layers has 4, but --num-layers is 4"),
        ("--num-layers 6 --num-layers-per-virtual-pipeline-stage 4", "a multiple of 4"),
        ("--moe-zero-memory 1", "--moe-zero-memory must be one of disable, level0, level1"),
        ("--swap-attention mlp", "--swap-attention takes no value"),
        ("--recompute-granularity full", "needs --recompute-num-layers"),
        ("--num-layers 4.0", "--num-layers must be a whole number"),
        ("--noop-layers 1 --num-layer-list 6,2", "needs pipeline stages of equal length"),
        (f"{PIPELINE} --num-virtual-stages-per-pipeline-rank 4", "different numbers of chunks"),
        ("--bf16 \u2013swap-attention", "two plain hyphens"),
        ("--bf16\N{NO-BREAK SPACE}--swap-attention", "a word of its own"),
        (["--bf16", "--num-layers 4"], "a word of its own"),
        ("pretrain.sh", "no option"),
    ],
    ids=lambda text: str(text)[:30],
)
def test_a_mistake_is_named(args, message):
    with pytest.raises(ValueError, match=re.escape(message)):
        megatron.translate(args, None)


NEEDING_A_SHELL = {
    "variable": "--recompute-num-layers $N",
    "variable that may hold options": "--lr 1 ${MORE}",
    "variable in a list": ["--lr", "1", "$MORE"],
    "substitution": "--lr 1 `cat more`",
    "remark in backquotes": "--lr 1 `# tuned` --swap-attention",
    "definition": 'ARGS="--swap-attention --bf16"',
    "array": "ARGS=(\n--swap-attention\n)",
    "branches": "if true\nthen\nrun --num-layers 2\nelse\nrun --num-layers 4\nfi",
    "alternatives": "run --num-layers 2 || run --num-layers 4",
    "two commands": "run --swap-attention  # first\nrun --bf16",
    "nested command": "srun --nodes 2 bash -c 'run --swap-attention'",
    "open quote": '--swap-attention "',
    "doublings": 'A="--x 1"\n' + 'A="$A $A"\n' * 24 + "run $A",
    "too long": "--lr " + "1" * (1 << 20),
}


@pytest.mark.parametrize("args", NEEDING_A_SHELL.values(), ids=NEEDING_A_SHELL)
def test_what_needs_a_shell_is_refused_with_advice(args):
    with pytest.raises(ValueError, match=re.escape("from_megatron(sys.argv[1:]")):
        megatron.translate(args, 0)


def test_many_blank_lines_take_no_time():
    start = time.process_time()
    assert megatron.translate("\n" * 100_000 + LINE, 1).policy == POLICY
    assert time.process_time() - start < 1


@pytest.mark.parametrize("args", [None, b"--bf16", Path("pretrain.sh")])
def test_other_types_are_refused(args):
    with pytest.raises(TypeError, match="args must be"):
        megatron.translate(args, None)


def test_the_session_and_the_policy_train_and_one_warning_names_the_rest():
    shallow = functools.partial(LanguageModel, depth=3)
    args = "--lr 1e-4 --swap-attention --swap-modules attention --recompute-num-layers 2 --bf16"
    with pytest.warns(UserWarning, match=r"no effect in Ebbtide: --lr, --bf16$") as caught:
        session, policy = ebbtide.from_megatron(args, "100%")
    assert len(caught) == 1
    paged = train(shallow, session=session, policy=policy, steps=2)
    assert paged.losses == train(shallow, steps=2).losses
    assert paged.report.activations.written_bytes > 0


@seeded
@given(data=st.data())
def test_layout_and_quoting_never_change_the_result(data):
    gaps = st.sampled_from([" ", "\t", " \\\n", " \\\r\n  ", " \\ \n", " # a --remark\n"])
    spellings = st.sampled_from([str, '"{}"'.format, "'{}'".format])
    options = data.draw(st.permutations(re.split(" (?=--)", LINE)))
    quoted = [" ".join(map(data.draw(spellings), option.split())) for option in options]
    text = "".join(option + data.draw(gaps) for option in quoted)
    assert megatron.translate(text, 1).policy == POLICY


WORDS = [*re.findall(r"--[a-z-]+", LINE), "--moe-zero-memory", "level1", "all", "1", "2", "1e99"]
WORDS += ["0", "-1", "nan", "A=", "A+=", "$A", "${A[@]}", "$(", *"\"'\\#()`,=;\n\0", " ", " ", " "]


@seeded
@given(words=st.lists(st.sampled_from(WORDS) | st.text(max_size=2), max_size=12))
def test_anything_is_read_or_explained(words):
    for args in (words, "".join(words), " ".join(words)):
        message = "--"
        try:
            megatron.translate(args, 0)
        except ValueError as error:
            message = str(error)
        assert "--" in message or "sys.argv" in message
