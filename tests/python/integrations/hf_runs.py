"""Small Hugging Face models, and runs of them with and without a budget."""

import contextlib
import os
from dataclasses import dataclass, field

import ebbtide.hf
import torch
import transformers
from accelerate.state import AcceleratorState, GradientState
from budgets import MARGIN, MIB, tight_session, within_budget
from training import VOCABULARY, assert_same_tensors

ROOM_MIB = 24
SAVING = {"save_strategy": "steps", "save_steps": 2}


def llama(width=256, depth=8, seed=0, **options):
    """By default 32 MiB of weights: more than the room, even without gradients and state."""
    torch.manual_seed(seed)
    config = transformers.LlamaConfig(
        vocab_size=VOCABULARY,
        hidden_size=width,
        intermediate_size=4 * width,
        num_hidden_layers=depth,
        num_attention_heads=4,
        tie_word_embeddings=True,
        attention_dropout=0.1,  # so that resuming must restore the generator too
        **options,
    )
    return transformers.LlamaForCausalLM(config)


def tiny():
    return llama(width=16, depth=1)


def mixtral(width=4, depth=1, seed=0):
    """Its experts are fused in memory, and apart in its files."""
    torch.manual_seed(seed)
    config = transformers.MixtralConfig(
        vocab_size=VOCABULARY,
        hidden_size=width,
        intermediate_size=2 * width,
        num_hidden_layers=depth,
        num_attention_heads=2,
        num_key_value_heads=2,
        num_local_experts=3,
        tie_word_embeddings=True,
    )
    return transformers.MixtralForCausalLM(config)


def texts(count=12, length=8, seed=1):
    rows = torch.randint(VOCABULARY, (count, length), generator=torch.Generator().manual_seed(seed))
    return [{"input_ids": row, "labels": row} for row in rows]


def batches(count, **options):
    return [{name: row[None] for name, row in text.items()} for text in texts(count, **options)]


def forget_accelerator():
    """Accelerate keeps the first run's precision for the whole process."""
    AcceleratorState._reset_state(reset_partial_state=True)
    GradientState._reset_state()
    for name in ("ACCELERATE_MIXED_PRECISION", "ACCELERATE_USE_CPU"):
        os.environ.pop(name, None)


def arguments(folder, **options):
    defaults = {
        "use_cpu": True,
        "max_steps": 3,
        "per_device_train_batch_size": 1,
        "learning_rate": 1e-3,
        "weight_decay": 0.1,
        "logging_steps": 1,
        "save_strategy": "no",
        "report_to": [],
        "disable_tqdm": True,
    }
    return transformers.TrainingArguments(folder, **defaults | options)


def trainer_for(model, folder, *, kind=ebbtide.hf.Trainer, own=None, **options):
    """`own` are the arguments of the Trainer itself."""
    data = {"train_dataset": texts(), "eval_dataset": texts(2, seed=2)}
    return kind(model, arguments(folder, **options), **data, **own or {})


def trained(trainer, checkpoint=None):
    trainer.train(checkpoint and str(checkpoint))
    return Outcome(logged(trainer), [trainer.model])


def logged(trainer):
    """All but the times."""
    names = ("step", "loss", "grad_norm", "learning_rate", "eval_loss")
    entries = (entry for entry in trainer.state.log_history if "train_runtime" not in entry)
    return [{name: entry[name] for name in names if name in entry} for entry in entries]


@dataclass
class Outcome:
    values: list
    models: list
    report: object = None
    tensor_bytes: int = field(init=False)

    def __post_init__(self):
        # A weight that is trained has a gradient and two moments. Activations come on top.
        weights = (weight for model in self.models for weight in model.parameters())
        self.tensor_bytes = sum(w.nbytes * (4 if w.requires_grad else 1) for w in weights)


def assert_same(got, wanted):
    assert got.values == wanted.values
    for model, reference in zip(got.models, wanted.models, strict=True):
        assert_same_tensors(model.state_dict(), reference.state_dict())


def under_budget(prepare, *, room_mib=ROOM_MIB, may_overshoot=False):
    """Runs in half the memory that the tensors need, or less.

    `prepare(session)` builds the model, which may touch file pages, and returns the work to do.
    """
    with tight_session(room_mib) as session:
        work = prepare(session)
        with contextlib.nullcontext() if may_overshoot else within_budget(session):
            outcome = work()
    outcome.report = session.report()
    assert 2 * (room_mib * MIB + MARGIN) <= outcome.tensor_bytes
    for moved_bytes in (outcome.report.written_bytes, outcome.report.read_bytes):
        assert moved_bytes >= outcome.tensor_bytes // 2
    assert may_overshoot or outcome.report.stray_overshoots == 0
    return outcome


def assert_same_under_budget(prepare, **options):
    plain = prepare(None)()
    # Off any checkpoint's pages, which could leave the resident size and so widen the room.
    for weight in (weight for model in plain.models for weight in model.parameters()):
        weight.data = weight.data.clone()
    paged = under_budget(prepare, **options)
    assert_same(paged, plain)
    return paged
