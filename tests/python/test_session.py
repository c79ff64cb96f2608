"""Opening, closing, reporting, and every way in which a session says no."""

import contextlib
import json
import re
import xml.etree.ElementTree as ET
from pathlib import Path

import ebbtide
import pytest
import torch
import training
from budgets import MIB, swap_descriptors, tight_session
from ebbtide import _cli
from fault_helpers import damage_swap_space, files_limited_to
from training import LanguageModel, assert_same_tensors, heavy_model, light_pass, tokens, train


@pytest.mark.parametrize("memory", ["lots", "", "-1GiB", 0, "1,5GB", "150%", float("nan")])
def test_a_bad_size_is_named(memory):
    with pytest.raises(ValueError, match="memory"):
        ebbtide.Session(memory)


@pytest.mark.parametrize("memory", [8, "8", "2MiB", "50MB", 128 * MIB - 1, "1e-6%"])
def test_a_budget_that_no_process_can_meet_is_refused_at_once(memory):
    with pytest.raises(ValueError, match=r"memory=.* is only .*128 MiB.* no unit is bytes"):
        ebbtide.Session(memory).close()


@pytest.mark.parametrize(
    ("options", "error", "words"),
    [
        ({"margin": "some"}, ValueError, "margin"),
        ({"io_engine": "aio"}, ValueError, "io_engine"),
        ({"io_depth": 0}, ValueError, "io_depth"),
        ({"io_threads": "4"}, TypeError, "io_threads"),
        ({"io_block_size": 1000}, ValueError, "block"),
        ({"path": 3}, TypeError, "path"),
    ],
)
def test_a_bad_option_is_named(options, error, words):
    with pytest.raises(error, match=words):
        ebbtide.Session("100%", **options)


def test_a_missing_folder_is_named(tmp_path):
    with pytest.raises(ebbtide.StorageError, match=r"absent.*(does not exist|No such)"):
        ebbtide.Session("100%", path=tmp_path / "absent")


def test_a_read_only_folder_is_named(run_script):
    # Root may write anywhere, so this runs as nobody.
    run_script("""
        import os, pytest, ebbtide
        ebbtide.Session  # which loads PyTorch, while its files may still be read
        if os.geteuid() == 0:
            os.seteuid(65534)
        with pytest.raises(ebbtide.StorageError, match=r"/usr.*(read-only|Permission denied)"):
            ebbtide.Session("100%", path="/usr")
    """)


@pytest.mark.skipif(not Path("/dev/shm").is_dir(), reason="no tmpfs at hand")
def test_a_folder_in_memory_is_warned_of():
    with pytest.warns(RuntimeWarning, match="saves nothing"):
        ebbtide.Session("100%", path="/dev/shm").close()


def test_one_session_at_a_time_and_none_after_close():
    with ebbtide.Session("100%") as session, pytest.raises(ebbtide.Error, match="already open"):
        ebbtide.Session("100%")
    session.close()
    with pytest.raises(ebbtide.Error, match="closed"):
        session.attach(LanguageModel())


@pytest.mark.parametrize("argument", ["model", "optimizer", "policy"])
def test_attach_names_a_wrong_argument(argument):
    with ebbtide.Session("100%") as session, pytest.raises(TypeError, match=argument):
        session.attach(**{"model": LanguageModel(), argument: "wrong"})


def test_swap_space_has_no_name_and_ends_with_the_session(disk_folder):
    train()
    with tight_session(28, path=disk_folder):
        LanguageModel()(tokens())
        assert len(swap_descriptors(disk_folder)) >= 1
        assert not list(Path(disk_folder).iterdir())
    assert not swap_descriptors(disk_folder)


def test_the_report_is_a_table_of_what_happened():
    train(heavy_model, light_pass)
    report = train(heavy_model, light_pass, session=tight_session(32)).report
    weight_bytes = sum(p.nbytes for p in heavy_model().parameters() if p.nbytes >= 32 << 10)
    assert report.parameters.resident_bytes + report.parameters.disk_bytes == weight_bytes
    assert report.optimizer_state.total_bytes == 2 * weight_bytes
    assert report.steps == 3
    assert report.stall_seconds > 0
    assert report.written_bytes > report.swap_bytes > 2 * weight_bytes
    for words in ("peak", "budget", "Stalled", "optimizer state", "on disk", "written"):
        assert words in str(report)


@pytest.mark.parametrize("room_mib", [28, 400])
def test_a_real_step_can_be_drawn_and_planned_from(room_mib, tmp_path, capsys):
    train()
    with tight_session(room_mib) as session:
        with pytest.raises(ValueError, match="no whole step"):
            session.save_trace(tmp_path / "step.json")
        model = LanguageModel()
        optimizer = ebbtide.AdamW(model.parameters())
        for step in range(3):
            training.one_pass(model, step)
            training.update(model, optimizer)
        session.save_trace(tmp_path / "step.json")
        session.save_picture(tmp_path / "step.svg")
    assert json.loads((tmp_path / "step.json").read_text())["traceEvents"]
    assert "activations" in "".join(ET.parse(tmp_path / "step.svg").getroot().itertext())
    smaller = str(session.report().needed_bytes)
    assert _cli.main(["plan", str(tmp_path / "step.json"), "--memory", smaller]) == 0
    assert "step" in capsys.readouterr().out.lower()


def test_an_interrupted_forward_leaves_the_session_usable():
    def interrupt(*_):
        raise KeyboardInterrupt

    def run_pass(model, step):
        with model.layers[3].register_forward_hook(interrupt), pytest.raises(KeyboardInterrupt):
            model(tokens())
        return training.one_pass(model, step)

    report = training.assert_same_as_resident(LanguageModel, run_pass, room_mib=28).report
    assert report.activations.read_bytes > 100 * MIB
    assert torch._C._autograd._top_saved_tensors_default_hooks(False) is None


BUDGET_SCRIPT = """
    import sys, budgets, ebbtide, training
    session = ebbtide.Session(sys.argv[1])
    model = training.LanguageModel(width=256, depth=4)
    optimizer = ebbtide.AdamW(model.parameters(), overlap=sys.argv[2] == "True")
    session.attach(model, optimizer)
    try:
        with budgets.within_budget(session):
            for step in range(3):
                model(training.tokens(128, 64)).backward()
                training.update(model, optimizer)
    except ebbtide.BudgetError as error:
        print(f"step {step}: {error}")
"""


@pytest.mark.parametrize("overlap", [pytest.param(False, marks=pytest.mark.thorough), True])
def test_an_impossible_budget_names_one_that_works_and_is_near_the_least(run_script, overlap):
    refusal = run_script(BUDGET_SCRIPT, "128MiB", overlap)
    named_mib = int(re.match(r'step 0: .*memory="(\d+)MiB"', refusal)[1])
    assert run_script(BUDGET_SCRIPT, f"{named_mib}MiB", overlap) == ""
    if not overlap:
        assert "cannot be met" in run_script(BUDGET_SCRIPT, f"{named_mib / 1.15}MiB", overlap)


def test_a_full_disk_names_the_space_needed_and_loses_nothing(disk_folder):
    wanted = train(steps=1).weights
    with tight_session(28, path=disk_folder) as session:
        torch.manual_seed(0)
        model = LanguageModel()
        optimizer = ebbtide.AdamW(model.parameters(), lr=1e-3)
        batch = tokens()
        with files_limited_to(64 * MIB), pytest.raises(ebbtide.StorageError) as refusal:
            model(batch)
        message = str(refusal.value)
        del refusal
        model(batch).backward()
        training.update(model, optimizer)
    assert disk_folder in message
    needed_bytes = int(re.search(r"up to about (\d+) MiB", message)[1]) * MIB
    assert session.report().swap_bytes <= needed_bytes <= 3 * session.report().swap_bytes
    assert_same_tensors(model.state_dict(), wanted)


def test_an_update_that_fills_the_disk_is_finished_later():
    def update(model, optimizer):
        limited = ebbtide._pager.paging.pager is not None and not optimizer.state
        with contextlib.ExitStack() as stack:
            if limited:
                stack.enter_context(files_limited_to(MIB))
                stack.enter_context(pytest.raises(ebbtide.StorageError))
            optimizer.step()
        optimizer.zero_grad()

    training.assert_same_as_resident(heavy_model, light_pass, room_mib=32, run_update=update)


def test_a_damaged_activation_is_named(disk_folder):
    train()
    with tight_session(28, path=disk_folder):
        loss = LanguageModel()(tokens())
        damage_swap_space(disk_folder)
        with pytest.raises(ebbtide.StorageError, match=r"damaged on disk.*checksum"):
            loss.backward()
        del loss


def test_a_damaged_parameter_is_named(disk_folder):
    train(heavy_model, light_pass)
    session = tight_session(32, path=disk_folder)
    model = heavy_model()
    with torch.no_grad():
        model(tokens(2, 16))
        damage_swap_space(disk_folder)
        with pytest.raises(ebbtide.StorageError, match="a parameter was damaged on disk"):
            model(tokens(2, 16))
    with pytest.raises(ebbtide.StorageError, match="damaged"):
        session.close()


@pytest.mark.parametrize("by_closure", [False, True])
def test_a_step_that_is_repeated_after_a_budget_error_updates_once(by_closure):
    def differentiate():
        optimizer.zero_grad()
        model(torch.randn(8, 128)).sum().backward()

    with ebbtide.Session("160MiB") as session:
        model = torch.nn.Linear(128, 128)
        optimizer = ebbtide.AdamW(model.parameters())
        session.attach(model, optimizer)
        if by_closure:
            optimizer.step(differentiate)  # whose error comes before the next can change anything
        else:
            differentiate()
        with pytest.raises(ebbtide.BudgetError):
            optimizer.step(differentiate if by_closure else None)
        if not by_closure:
            optimizer.step()
        assert optimizer.state[model.weight]["step"] == 1
