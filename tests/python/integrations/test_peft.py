"""LoRA through PEFT, on a frozen base that does not fit."""

from pathlib import Path

import ebbtide
import peft
import pytest
import torch
import transformers
from budgets import MARGIN, status_bytes, tight_session
from hf_runs import (
    ROOM_MIB,
    SAVING,
    Outcome,
    assert_same,
    assert_same_under_budget,
    batches,
    llama,
    trained,
    trainer_for,
    under_budget,
)
from training import assert_same_tensors, update

#: The adapters and the padding come on top. Writing one layer of five again would exceed this.
ONCE = 1.2


@pytest.fixture(scope="module")
def pretrained(tmp_path_factory):
    """A folder with 81 MiB of weights."""
    folder = tmp_path_factory.mktemp("base")
    llama(width=512, depth=5).save_pretrained(folder)
    return folder


def base_from(folder):
    return transformers.AutoModelForCausalLM.from_pretrained(folder)


def lora_on(folder, seed=0):
    torch.manual_seed(seed)
    config = peft.LoraConfig(r=16, target_modules=["q_proj", "down_proj"], lora_dropout=0.1)
    return peft.get_peft_model(base_from(folder), config)


def test_the_base_is_written_once_and_then_only_read(pretrained):
    steps = 3

    def prepare(session):
        model = lora_on(pretrained).train()
        optimizer = ebbtide.AdamW(model.parameters(), overlap=True)
        if session:
            session.attach(model, optimizer)

        def work():
            losses = []
            for batch in batches(steps):
                loss = model(**batch, use_cache=False).loss
                loss.backward()
                update(model, optimizer)
                losses.append(loss.item())
            return Outcome(losses, [model])

        return work

    paged = assert_same_under_budget(prepare)
    frozen_bytes = sum(w.nbytes for w in paged.models[0].parameters() if not w.requires_grad)
    weights = paged.report.parameters
    assert weights.written_bytes < ONCE * frozen_bytes
    assert weights.read_bytes >= steps * frozen_bytes


def test_a_checkpoint_that_is_mapped_elsewhere_too_leaves_memory(pretrained):
    """As when each rank loads it."""
    other, model = base_from(pretrained), base_from(pretrained)
    sums = [weight.sum() for weight in other.parameters()]
    before_bytes = status_bytes("RssFile")
    with tight_session(ROOM_MIB) as session:
        session.attach(model)
        assert status_bytes("RssFile") <= before_bytes + MARGIN
    assert [weight.sum() for weight in model.parameters()] == sums


def test_through_the_trainer_only_the_adapter_is_saved_and_it_resumes(pretrained, disk_folder):
    def prepare(session, checkpoint=None):
        own = {"session": session, "overlap": True}
        options = SAVING | {"eval_strategy": "steps", "eval_steps": 1, "label_names": ["labels"]}
        folder = Path(disk_folder, "resumed" if checkpoint else "paged" if session else "plain")
        model = lora_on(pretrained, seed=bool(checkpoint))
        trainer = trainer_for(model, folder, own=own, load_best_model_at_end=True, **options)
        return lambda: trained(trainer, checkpoint)

    whole = assert_same_under_budget(prepare)
    halfway = Path(disk_folder, "paged", "checkpoint-2")
    assert [path.name for path in halfway.glob("*.safetensors")] == ["adapter_model.safetensors"]
    resumed = under_budget(lambda session: prepare(session, halfway))
    assert_same(resumed, whole)
    frozen_bytes = sum(w.nbytes for n, w in whole.models[0].named_parameters() if "lora" not in n)
    assert whole.report.parameters.written_bytes < ONCE * frozen_bytes


def test_an_adapter_is_saved_loaded_and_merged(pretrained, tmp_path):
    def prepare(session):
        model = lora_on(pretrained)
        optimizer = ebbtide.AdamW(model.parameters(), overlap=True)
        base = base_from(pretrained)
        if session:
            session.attach(model, optimizer)
            session.attach(base)
        (batch,) = batches(1)

        def work():
            before = model(**batch).loss
            before.backward()
            update(model, optimizer)
            model.save_pretrained(tmp_path)
            loaded = peft.PeftModel.from_pretrained(base, tmp_path)
            with torch.no_grad():
                losses = [model.eval()(**batch).loss.item(), loaded(**batch).loss.item()]
                merged = loaded.merge_and_unload()
                losses.append(merged(**batch).loss.item())
            if session:
                trainer_for(merged, tmp_path / "merged", own={"session": session}).save_model()
            assert before.item() > losses[0] == losses[1] == pytest.approx(losses[2], rel=1e-5)
            return Outcome(losses, [model, merged])

        return work

    _, merged = assert_same_under_budget(prepare).models
    assert_same_tensors(base_from(tmp_path / "merged").state_dict(), merged.state_dict())
