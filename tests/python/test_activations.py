"""Activations go to disk and come back, and the numbers do not change."""

import ebbtide
import pytest
import torch
import training
from budgets import MIB, tight_session
from ebbtide._cpu import allocator
from torch import nn
from torch.utils.checkpoint import checkpoint
from training import (
    Block,
    LanguageModel,
    NoisyBlock,
    assert_same_as_resident,
    one_pass,
    tokens,
    train,
)


def tied():
    model = LanguageModel()
    model.head.weight = model.embedding.weight
    return model


def partly_frozen():
    model = LanguageModel()
    model.layers[1::2].requires_grad_(False)
    return model


def with_unused_weights():
    model = LanguageModel()
    model.unused = nn.Linear(256, 256)
    return model


class StridedBlock(Block):
    def forward(self, x):
        wide = self.mlp.up(self.norm(x))
        gated = wide[..., 1::4] * wide.flip(-1)[..., ::4].sin()
        spread = wide[:, :1, 3:67].expand_as(x) * x.transpose(0, 1).cos().transpose(0, 1)
        return super().forward(x + 0.1 * (gated + spread))


def accumulate(model, step):
    return one_pass(model, step).detach() + one_pass(model, step).detach()


def backward_twice(model, step):
    loss = model(tokens())
    loss.backward(retain_graph=True)
    (2 * loss).backward()
    return loss


def out_of_order(model, step):
    losses = [model(tokens(32)) for _ in range(3)]
    for index in (1, 0, 2) if step % 2 else (2, 0, 1):
        losses[index].backward()
    return sum(losses)


def evaluate_between(model, step):
    with torch.no_grad():
        held_out = model.eval()(tokens())
    return held_out + one_pass(model.train(), step)


def changing_shapes(model, step):
    loss = model(tokens((64, 47, 71)[step % 3], (32, 37, 29)[step % 3]))
    loss.backward()
    return loss


def forked_loader(model, step):
    rows = tokens(128)
    first, second = torch.utils.data.DataLoader(rows, batch_size=64, num_workers=2)
    loss = model(first)
    # These workers fork while activations are on disk.
    (again,) = torch.utils.data.DataLoader(second, batch_size=64, num_workers=1)
    assert torch.equal(again, rows[64:])
    loss.backward()
    return loss


CASES = {
    "dropout": (lambda: LanguageModel(dropout=0.1), one_pass),
    "tied": (tied, one_pass),
    "frozen": (partly_frozen, one_pass),
    "unused": (with_unused_weights, one_pass),
    "strides": (lambda: LanguageModel(block=StridedBlock), one_pass),
    "filled after saving": (lambda: LanguageModel(block=NoisyBlock), one_pass),
    "accumulation": (LanguageModel, accumulate),
    "retain_graph": (LanguageModel, backward_twice),
    "out of order": (LanguageModel, out_of_order),
    "evaluation": (lambda: LanguageModel(dropout=0.1), evaluate_between),
    "changing shapes": (LanguageModel, changing_shapes),
    "forked loader": (LanguageModel, forked_loader),
}


def assert_mostly_offloaded(report):
    saved = report.activations
    assert saved.total_bytes > 200 * MIB
    assert min(saved.written_bytes, saved.read_bytes) > saved.total_bytes / 2


@pytest.mark.parametrize("case", CASES)
def test_same_numbers(case):
    paged = assert_same_as_resident(*CASES[case], room_mib=28)
    assert_mostly_offloaded(paged.report)
    plain = train(*CASES[case], make_optimizer=torch.optim.AdamW)
    assert paged.losses == pytest.approx(plain.losses, rel=1e-3)


def test_thread_engine_over_two_folders(disk_folder):
    options = {"path": [disk_folder] * 2, "io_engine": "threads", "io_block_size": "256KiB"}
    assert_mostly_offloaded(assert_same_as_resident(room_mib=28, session_options=options).report)


def test_copying_where_the_allocator_cannot_be_hooked(run_script):
    run_script("""
        import pytest, training
        from ebbtide._cpu import allocator
        allocator.hook_failure = lambda: "no hook"
        with pytest.warns(RuntimeWarning, match="no hook") as warned:
            for model in (training.NoisyBlock, training.Block):
                make = lambda: training.LanguageModel(block=model)
                report = training.assert_same_as_resident(make, room_mib=64).report
                assert report.activations.read_bytes > report.activations.total_bytes / 3
                assert report.parameters.total_bytes and report.gradients.total_bytes
        assert len(warned) == 1
    """)


@pytest.mark.thorough
def test_the_pool_serves_a_pytorch_that_does_not_call_posix_memalign(run_script):
    run_script("""
        import pytest, torch, training
        from ebbtide import _native
        from ebbtide._cpu import allocator
        hook = _native.hook
        _native.hook = lambda name, kind: kind is allocator._Hook.HEAP or hook(name, kind)
        older = torch.ones(1 << 20)
        assert allocator.hook_failure() is None
        del older
        report = training.assert_same_as_resident(room_mib=28).report
        assert report.activations.read_bytes > report.activations.total_bytes / 3
        with pytest.raises(RuntimeError, match="allocate"):
            torch.empty(1 << 60)
    """)


def test_the_hook_works_on_this_pytorch():
    assert allocator.hook_failure() is None
    with ebbtide.Session("100%"):
        assert torch.empty(1 << 20).data_ptr() % 4096 == 0


def test_nothing_moves_when_everything_fits():
    report = train(session=tight_session(400)).report
    assert report.activations.total_bytes > 200 * MIB
    assert report.written_bytes == report.read_bytes == report.swap_bytes == 0


def test_the_plan_leaves_few_misses():
    train()
    with tight_session(40) as session:
        model = LanguageModel()
        optimizer = ebbtide.AdamW(model.parameters())
        session.attach(model, optimizer)
        reports = []
        for step in range(5):
            one_pass(model, step)
            training.update(model, optimizer)
            reports.append(session.report())
    before, after = reports[2], reports[4]
    assert after.missed_bytes - before.missed_bytes < (after.read_bytes - before.read_bytes) / 10


class ChangesWhatItSaved(Block):
    def forward(self, x):
        return super().forward(x).exp().add_(1).log()


def test_an_in_place_change_to_a_saved_tensor_raises():
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        train(lambda: LanguageModel(block=ChangesWhatItSaved), session=tight_session(28))


@pytest.mark.parametrize("overlap", [False, True])
def test_an_update_between_forward_and_backward_raises(overlap):
    with ebbtide.Session("100%"):
        model = LanguageModel(depth=1)
        optimizer = ebbtide.AdamW(model.parameters(), overlap=overlap)
        one_pass(model, 0)
        loss = model(tokens())
        optimizer.step()
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            loss.backward()


@pytest.mark.parametrize("reentrant", [False, True])
def test_gradient_checkpointing(reentrant):
    class Checkpointed(Block):
        def forward(self, x):
            return checkpoint(super().forward, x, use_reentrant=reentrant)

    assert_same_as_resident(lambda: LanguageModel(block=Checkpointed, dropout=0.1), room_mib=32)


def test_compiled_layers_keep_their_numbers_and_their_activations_move():
    def compiled():
        model = LanguageModel()
        for layer in model.layers:
            layer.compile(backend="aot_eager")
        return model

    assert_mostly_offloaded(assert_same_as_resident(compiled, room_mib=48).report)


def test_a_forward_with_no_backward_leaves_nothing():
    train()
    with tight_session(28) as session:
        loss = LanguageModel()(tokens())
        assert session.report().activations.disk_bytes > 50 * MIB
        del loss
        assert session.report().activations.disk_bytes == 0


def test_a_graph_outlives_its_session():
    def gradient(session):
        torch.manual_seed(0)
        model = LanguageModel()
        loss = model(tokens())
        if session:
            assert session.report().activations.disk_bytes > 50 * MIB
            session.close()
        loss.backward()
        return model.embedding.weight.grad

    wanted = gradient(None)
    assert torch.equal(gradient(tight_session(28)), wanted)
