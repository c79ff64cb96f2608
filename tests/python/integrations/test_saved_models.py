"""The files that ebbtide.hf.Trainer writes a model to, and resuming from them."""

import contextlib
import json
import shutil
from pathlib import Path

import ebbtide
import ebbtide.hf
import pytest
import torch
import transformers
from budgets import tight_session, within_budget
from ebbtide.hf._conversion import Conversion
from hf_runs import SAVING, assert_same, llama, mixtral, tiny, trained, trainer_for
from safetensors.torch import load_file, save_file
from training import assert_same_tensors

SIZES = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "vocab_size": 64}
WIDE = {"intermediate_size": 32}


def shake(model):
    with torch.no_grad():
        for weight in model.parameters():
            weight.add_(torch.rand_like(weight))


def weights_in(folder):
    files = Path(folder).glob("**/model*.safetensors")
    return {f"{f.relative_to(folder)}:{n}": t for f in files for n, t in load_file(f).items()}


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("GPT2LMHeadModel", {}),
        ("BertForMaskedLM", WIDE),
        ("T5ForConditionalGeneration", {"d_ff": 32}),
        ("MixtralForCausalLM", WIDE | {"num_key_value_heads": 2}),
        ("GPTNeoXForCausalLM", WIDE),
        ("ViTForImageClassification", WIDE | {"image_size": 16, "patch_size": 8}),
    ],
)
def test_it_writes_what_the_stock_trainer_writes_and_reads_that_back(kind, options, tmp_path):
    """These tie weights in their own ways, or rename or convert them when they are loaded."""
    kind, ours, stock = getattr(transformers, kind), tmp_path / "ours", tmp_path / "stock"
    kind(kind.config_class(**SIZES, **options)).save_pretrained(ours, max_shard_size="20KB")
    model = kind.from_pretrained(ours)
    shake(model)
    trainer_for(model, stock, kind=transformers.Trainer).save_model()
    trainer_for(model, ours).save_model()
    assert_same_tensors(weights_in(ours), weights_in(stock))
    assert_same_tensors(kind.from_pretrained(ours).state_dict(), model.state_dict())
    for folder in (ours, stock):
        other = kind(model.config)
        trainer_for(other, tmp_path)._load_from_checkpoint(str(folder))
        assert_same_tensors(other.state_dict(), model.state_dict())


def test_each_kind_of_conversion_is_made_and_undone():
    def convert(state):
        a, b, c = state.values()
        joined = torch.cat([a.t().reshape(4, 3), b[:, :3], b.new_zeros(1, 3)])
        return {
            "joined": torch.stack(joined.chunk(3), dim=1),
            "view": b[:, 3:],
            "picked": c[:, [2, 0]].flatten(),
            "rest": c[:, 1].contiguous(),
        }

    state = {"a": torch.randn(4, 3), "b": torch.randn(5, 5)[1:], "c": torch.randn(2, 3)}
    saving = Conversion(convert, state)
    saving.fill()
    assert_same_tensors(saving.converted(), convert(state))
    blank = {name: torch.zeros_like(tensor) for name, tensor in state.items()}
    loading = Conversion(convert, blank)
    for name, target in loading.converted().items():
        target.copy_(convert(state)[name])
    loading.write_back(loading.outline)
    assert_same_tensors(blank, state)
    with pytest.raises(ebbtide.Error, match="cannot be loaded in place"):
        Conversion(lambda state: {"a": state["a"].abs()}, state).check_reversible()


def test_shards_resume_and_the_best_model_is_loaded(tmp_path, monkeypatch):
    stock = transformers.MixtralForCausalLM.save_pretrained
    monkeypatch.setattr(
        transformers.MixtralForCausalLM,
        "save_pretrained",
        lambda *args, **options: stock(*args, **options, max_shard_size=500),
    )
    best = {"eval_strategy": "steps", "eval_steps": 2, "metric_for_best_model": "youth"}
    trainer = trainer_for(mixtral(), tmp_path, **SAVING, **best, load_best_model_at_end=True)
    trainer.compute_metrics = lambda _: {"youth": -trainer.state.global_step}
    trainer.train()
    halfway, end = tmp_path / "checkpoint-2", tmp_path / "checkpoint-3"
    assert len(list(halfway.glob("model-*.safetensors"))) > 1
    resumed = trained(trainer_for(mixtral(seed=1), tmp_path / "resumed"), halfway).models[0]
    for model, folder in ((trainer.model, halfway), (resumed, end)):
        assert_same_tensors(model.state_dict(), type(model).from_pretrained(folder).state_dict())


def test_a_checkpoint_of_format_1_resumes(tmp_path):
    whole = trained(trainer_for(mixtral(), tmp_path, **SAVING)).models[0]
    halfway = tmp_path / "checkpoint-2"
    shutil.copytree(Path(__file__).parents[1] / "data" / "trainer-v1", halfway, dirs_exist_ok=True)
    resumed = trained(trainer_for(mixtral(seed=1), tmp_path), halfway).models[0]
    torch.testing.assert_close(resumed.state_dict(), whole.state_dict())


def test_a_newer_format_and_another_model_are_refused(tmp_path):
    trained(trainer_for(mixtral(), tmp_path, **SAVING))
    halfway = tmp_path / "checkpoint-2"
    for other in (mixtral(depth=2), mixtral(width=8)):
        with pytest.raises(ValueError, match="does not fit the model"):
            trained(trainer_for(other, tmp_path), halfway)
    (halfway / "model.ebbtide.json").write_text(json.dumps({"version": 3}))
    with pytest.raises(ebbtide.StorageError, match="needs a newer Ebbtide"):
        trained(trainer_for(mixtral(), tmp_path), halfway)


def test_damaged_weights_are_refused_before_anything_changes(tmp_path):
    trained(trainer_for(tiny(), tmp_path, **SAVING))
    file = tmp_path / "checkpoint-2" / "model.safetensors"
    data = bytearray(file.read_bytes())
    data[-1] ^= 1
    file.write_bytes(data)
    trainer = trainer_for(tiny(), tmp_path)
    with pytest.raises(ebbtide.StorageError, match=r"model\.safetensors' is damaged"):
        trainer.train(str(file.parent))
    assert_same_tensors(trainer.model.state_dict(), tiny().state_dict())


class Plain(torch.nn.Module):
    def __init__(self, make=tiny):
        super().__init__()
        self.inner = make()

    def forward(self, input_ids, labels):
        return {"loss": self.inner(input_ids, labels=labels).loss}


def test_a_module_that_is_no_pretrained_model_resumes(tmp_path):
    whole = trained(trainer_for(Plain(), tmp_path, **SAVING))
    assert_same(trained(trainer_for(Plain(), tmp_path), tmp_path / "checkpoint-2"), whole)


class SavesInner(transformers.Trainer):
    """As sentence-transformers does."""

    def _save(self, output_dir=None, state_dict=None):
        self.model.inner.save_pretrained(output_dir)

    def _load_from_checkpoint(self, folder):
        loaded = type(self.model.inner).from_pretrained(folder)
        self.model.inner.load_state_dict(loaded.state_dict())


class Rewrites(transformers.Trainer):
    def _save(self, output_dir=None, state_dict=None):
        super()._save(output_dir, state_dict)
        file = f"{output_dir}/model.safetensors"
        save_file({name: tensor.double() for name, tensor in load_file(file).items()}, file)


class SavesMore(transformers.Trainer):
    def _save(self, output_dir=None, state_dict=None):
        wide = {name: tensor.double() for name, tensor in self.model.state_dict().items()}
        del wide["lm_head.weight"]
        super()._save(output_dir, wide | {"step": torch.tensor(self.state.global_step)})


@pytest.mark.parametrize(
    ("subclass", "make"), [(SavesInner, Plain), (Rewrites, mixtral), (SavesMore, mixtral)]
)
def test_a_subclass_saves_and_loads_in_its_own_way(subclass, make, tmp_path):
    class Mine(ebbtide.hf.Trainer, subclass):
        pass

    whole = trained(trainer_for(make(), tmp_path, kind=Mine, **SAVING))
    stock = trainer_for(whole.models[0], tmp_path / "stock", kind=subclass)
    stock.state.global_step = 3
    stock.save_model()
    assert_same_tensors(weights_in(tmp_path / "checkpoint-3"), weights_in(tmp_path / "stock"))
    assert_same(trained(trainer_for(make(), tmp_path, kind=Mine), tmp_path / "checkpoint-2"), whole)


def test_a_subclass_keeps_state_of_its_own_beside_the_optimizer(tmp_path):
    class Noting(transformers.Trainer):
        def _save_optimizer_and_scheduler(self, output_dir):
            super()._save_optimizer_and_scheduler(output_dir)
            Path(output_dir, "note").write_text("kept")

        def _load_optimizer_and_scheduler(self, checkpoint):
            super()._load_optimizer_and_scheduler(checkpoint)
            self.note = checkpoint and Path(checkpoint, "note").read_text()

    class Mine(ebbtide.hf.Trainer, Noting):
        pass

    whole = trained(trainer_for(tiny(), tmp_path, kind=Mine, **SAVING))
    trainer = trainer_for(tiny(), tmp_path, kind=Mine)
    assert_same(trained(trainer, tmp_path / "checkpoint-2"), whole)
    assert trainer.note == "kept"
    assert not (tmp_path / "checkpoint-2" / "optimizer.pt").exists()


def test_a_subclass_saves_and_loads_within_the_budget(disk_folder):
    class Mine(ebbtide.hf.Trainer, SavesInner):
        pass

    def save_and_load(session):
        trainer = trainer_for(Plain(llama), disk_folder, kind=Mine, own={"session": session})
        other = trainer_for(
            Plain(lambda: llama(seed=1)), disk_folder, kind=Mine, own={"session": session}
        )
        with within_budget(session) if session else contextlib.nullcontext():
            trainer.save_model()
            other._load_from_checkpoint(disk_folder)
        return trainer.model.state_dict(), other.model.state_dict()

    save_and_load(None)
    with tight_session(24) as session:
        saved, loaded = save_and_load(session)
    assert_same_tensors(loaded, saved)
