"""transformers' own Trainer, and ebbtide.hf.Trainer."""

import math
import sys
from functools import partial
from pathlib import Path
from unittest import mock

import ebbtide
import ebbtide.hf
import pytest
import ranks
import torch
import torch.distributed as dist
import transformers
from budgets import MIB
from hf_runs import (
    SAVING,
    assert_same,
    assert_same_under_budget,
    forget_accelerator,
    llama,
    mixtral,
    texts,
    tiny,
    trained,
    trainer_for,
    under_budget,
)
from training import assert_same_tensors


def test_the_stock_trainer_trains_saves_and_resumes_with_our_optimizer(disk_folder):
    def prepare(session, checkpoint=None, **options):
        model = llama()
        optimizer = ebbtide.AdamW(model.parameters(), overlap=True)
        if session:
            session.attach(model, optimizer)
        own = {"optimizers": (optimizer, torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5))}
        trainer = trainer_for(model, disk_folder, kind=transformers.Trainer, own=own, **options)
        return lambda: trained(trainer, checkpoint)

    whole = assert_same_under_budget(prepare)
    # Its checkpoints pass through memory whole.
    under_budget(lambda session: prepare(session, max_steps=2, **SAVING), may_overshoot=True)
    resumed = under_budget(
        lambda s: prepare(s, Path(disk_folder, "checkpoint-2")), may_overshoot=True
    )
    assert_same(resumed, whole)


@pytest.mark.parametrize(
    ("overlap", "options"),
    [
        (False, {"gradient_accumulation_steps": 2, "eval_strategy": "steps", "eval_steps": 1}),
        (True, {"bf16": True, "max_grad_norm": 0}),
        (True, {"gradient_checkpointing": True, "dataloader_num_workers": 1}),
    ],
    ids=["accumulation and evaluation", "bf16 unclipped", "checkpointing and a worker"],
)
@pytest.mark.filterwarnings("ignore:`gradient_checkpointing` is deprecated")
def test_ours_keeps_the_budget(overlap, options, disk_folder):
    def prepare(session):
        own = {"session": session, "overlap": overlap}
        trainer = trainer_for(llama(), disk_folder, own=own, max_steps=2, **options)
        return lambda: trained(trainer)

    paged = assert_same_under_budget(prepare)
    assert [entry["grad_norm"] > 0 for entry in paged.values if "loss" in entry] == [True, True]


@pytest.mark.parametrize(
    "make",
    [pytest.param(llama, marks=pytest.mark.thorough), partial(mixtral, 256, 7)],
    ids=["as it is", "converted"],
)
def test_saving_and_resuming_keep_the_budget_and_the_bits(make, disk_folder):
    def prepare(session, checkpoint=None):
        saving = SAVING if session and not checkpoint else {}
        own = {"session": session, "overlap": True}
        trainer = trainer_for(make(seed=bool(checkpoint)), disk_folder, own=own, **saving)

        def work():
            outcome = trained(trainer, checkpoint)
            if checkpoint:
                trainer.save_model()
            return outcome

        return work

    whole = assert_same_under_budget(prepare)
    halfway = Path(disk_folder, "checkpoint-2")
    assert_same(under_budget(lambda session: prepare(session, halfway)), whole)
    for folder in (disk_folder, Path(disk_folder, "checkpoint-3")):
        saved = transformers.AutoModelForCausalLM.from_pretrained(folder)
        assert_same_tensors(saved.state_dict(), whole.models[0].state_dict())


def test_the_best_checkpoint_outlasts_the_limit_and_is_loaded(disk_folder):
    def prepare(session):
        options = {"eval_strategy": "steps", "eval_steps": 1, "metric_for_best_model": "youth"}
        options |= {"save_strategy": "steps", "save_steps": 1, "save_total_limit": 1}
        options |= {"load_best_model_at_end": True, "save_only_model": not session, "max_steps": 2}
        folder = Path(disk_folder, "paged" if session else "plain")
        trainer = trainer_for(llama(), folder, own={"session": session, "overlap": True}, **options)
        trainer.compute_metrics = lambda _: {"youth": -trainer.state.global_step}

        def work():
            outcome = trained(trainer)
            assert [path.name for path in folder.glob("checkpoint-*")] == ["checkpoint-1"]
            first, last = (entry["eval_loss"] for entry in outcome.values if "eval_loss" in entry)
            assert trainer.evaluate()["eval_loss"] == first != last
            return outcome

        return work

    assert_same_under_budget(prepare)


@ranks.case
def test_two_ranks_train_save_and_resume_with_sharded_state(disk_folder):
    def prepare(session, checkpoint=None):
        options = {"ddp_backend": "gloo", "gradient_accumulation_steps": 2}
        options |= SAVING if session and not checkpoint else {}
        own = {"session": session, "overlap": True}
        if checkpoint:
            sharded = (ebbtide.AdamW, {"lr": 1e-3, "shard_state": True})
            own = {"session": session, "optimizer_cls_and_kwargs": sharded}
        trainer = trainer_for(llama(), disk_folder, own=own, **options)

        def work():
            outcome = trained(trainer, checkpoint)
            assert isinstance(trainer.model_wrapped, torch.nn.parallel.DistributedDataParallel)
            outcome.tensor_bytes += outcome.tensor_bytes // 4  # its buckets
            return outcome

        return work

    try:
        # DDP's buckets cannot move, nor can the copy of the weights that it first broadcasts.
        whole = assert_same_under_budget(prepare, room_mib=72)
        halfway = Path(disk_folder, "checkpoint-2")
        assert_same(under_budget(lambda session: prepare(session, halfway), room_mib=72), whole)
    finally:
        forget_accelerator()
    norms = [None, None]
    dist.all_gather_object(norms, [entry["grad_norm"] for entry in whole.values])
    assert norms[0] == norms[1]


@pytest.mark.parametrize("max_grad_norm", [0, 0.01])
def test_it_trains_as_the_stock_trainer_does_but_by_our_clipping(max_grad_norm, tmp_path):
    options = {"max_grad_norm": max_grad_norm, "adam_beta1": 0.5, "adam_epsilon": 1e-4}
    stock = trained(trainer_for(tiny(), tmp_path, kind=transformers.Trainer, **options))
    trainer = trainer_for(tiny(), tmp_path, **options)
    fast = ebbtide.AdamW.clip_grad_norm_
    with mock.patch.object(ebbtide.AdamW, fast.__name__, autospec=True, side_effect=fast) as clip:
        ours = trained(trainer)
    assert [call.args[1] for call in clip.mock_calls] == [max_grad_norm or math.inf] * 3
    assert ours.values == [pytest.approx(entry, rel=1e-5) for entry in stock.values]
    torch.testing.assert_close(ours.models[0].state_dict(), stock.models[0].state_dict())


def test_the_norm_includes_gradients_that_the_optimizer_lacks(tmp_path):
    def run(kind):
        model = tiny()
        own = {"optimizers": (ebbtide.AdamW(model.model.layers.parameters()), None)}
        return trained(trainer_for(model, tmp_path, kind=kind, own=own))

    assert_same(run(ebbtide.hf.Trainer), run(transformers.Trainer))


def test_a_skipped_step_leaves_no_clipping_behind(tmp_path):
    trainer = trainer_for(tiny(), tmp_path)
    trainer.accelerator.scaler = torch.amp.GradScaler("cpu")
    trainer.accelerator.unscale_gradients = lambda: trainer.accelerator.scaler.unscale_(
        trainer.optimizer.optimizer
    )
    trainer.model.model.norm.weight.register_hook(
        lambda gradient: gradient * (math.nan if trainer.state.global_step == 0 else 1)
    )
    first, *later = (entry["grad_norm"] for entry in trained(trainer).values)
    assert math.isnan(first)
    assert all(0 < norm < 100 for norm in later)
    assert all(weight.isfinite().all() for weight in trainer.model.parameters())


@pytest.mark.parametrize("optim", ["adamw_torch", "adafactor"])
def test_it_resumes_with_model_init_and_other_optimizers(optim, tmp_path):
    def run(checkpoint=None):
        with ebbtide.Session("100%") as session:
            own = {"model_init": tiny, "session": session}
            return trained(trainer_for(None, tmp_path, own=own, optim=optim, **SAVING), checkpoint)

    whole = run()
    assert_same(run(tmp_path / "checkpoint-2"), whole)


def test_it_resumes_from_a_stock_checkpoint_and_the_stock_trainer_refuses_ours(tmp_path):
    stock = trained(trainer_for(tiny(), tmp_path, kind=transformers.Trainer, **SAVING))
    ours = trained(trainer_for(tiny(), tmp_path / "ours", **SAVING), tmp_path / "checkpoint-2")
    torch.testing.assert_close(ours.models[0].state_dict(), stock.models[0].state_dict())
    with pytest.raises(FileNotFoundError, match=r"optimizer\.pt"):
        trainer_for(tiny(), tmp_path, kind=transformers.Trainer).train(
            str(tmp_path / "ours" / "checkpoint-3")
        )


def test_it_extends_another_subclass_and_applies_a_policy(tmp_path):
    class Both(ebbtide.hf.Trainer, transformers.Seq2SeqTrainer):
        pass

    options = {"use_cpu": True, "max_steps": 2, "report_to": [], "save_strategy": "no"}
    with ebbtide.Session("100%") as session:
        Both(
            llama(depth=1),
            transformers.Seq2SeqTrainingArguments(tmp_path, **options),
            train_dataset=texts(),
            session=session,
            policy=ebbtide.Policy(optimizer_offload="all"),
        ).train()
    assert session.report().optimizer_state.written_bytes >= 8 * MIB


@pytest.mark.parametrize(
    ("own", "options", "message"),
    [
        ({"policy": ebbtide.Policy()}, {}, "needs a session"),
        ({"overlap": True}, {"optim": "sgd"}, "overlap=True is for"),
        ({}, {"save_on_each_node": True}, "does not take save_on_each_node"),
    ],
)
def test_what_it_cannot_do_is_refused(own, options, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        trainer_for(tiny(), tmp_path, own=own, **options)


@pytest.mark.parametrize("replacement", [None, lambda self, folder: None], ids=["gone", "changed"])
def test_a_private_method_that_differs_is_named(replacement, monkeypatch, tmp_path):
    monkeypatch.setattr(transformers.Trainer, "_save", replacement)
    with pytest.raises(ebbtide.Error, match=r"has no _save\(output_dir, state_dict\)"):
        trainer_for(tiny(), tmp_path)


def test_a_missing_package_is_named(monkeypatch):
    monkeypatch.delattr(ebbtide, "hf")
    monkeypatch.delitem(sys.modules, "ebbtide.hf")
    monkeypatch.setitem(sys.modules, "accelerate", None)
    with pytest.raises(ModuleNotFoundError, match=r"needs accelerate: pip install 'ebbtide\[hf\]'"):
        ebbtide.hf  # noqa: B018


def test_ours_updates_in_backward_unless_the_arguments_need_gradients(disk_folder):
    def run(in_backward, **options):
        return trained(
            trainer_for(tiny(), disk_folder, own={"in_backward": in_backward}, **options)
        )

    with pytest.raises(ValueError, match="needs max_grad_norm=0, gradient_accumulation_steps=1"):
        run(True, gradient_accumulation_steps=2)
    early, plain = run(True, max_grad_norm=0), run(False, max_grad_norm=0)
    assert not any("grad_norm" in entry for entry in early.values)
    assert_same_tensors(early.models[0].state_dict(), plain.models[0].state_dict())


def test_ours_passes_state_bits_only_to_the_optimizer_that_it_makes(disk_folder):
    trainer = trainer_for(tiny(), disk_folder, own={"state_bits": 8})
    assert trainer.create_optimizer()._state_bits == 8
    with pytest.raises(ValueError, match="state_bits=8 is for the AdamW that the Trainer makes"):
        trainer_for(tiny(), disk_folder, own={"state_bits": 8}, optim="sgd")
