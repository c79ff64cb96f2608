"""`ebbtide run` runs a script as `python` does, and within a budget."""

import os
import pty
import re
import signal
import subprocess
import sys
import termios
import textwrap

import ebbtide
import pytest
import torch
from budgets import MIB, status_bytes
from checkpoint_helpers import is_same
from launching import EXAMPLES, ebbtide_run, python, succeeded

LOOKING = """
import atexit, pickle, sys, sibling
class Own: pass
atexit.register(lambda: print(len(pickle.dumps(Own()))))
print(sys.argv, sys.path[0], __name__, __file__, __package__, sorted(globals()))
print("torch" in sys.modules)
"""
ENDINGS = {
    "returns": "",
    "exits": "sys.exit(3)",
    "exits_with_words": "sys.exit('no data')",
    "raises": "def fail(): raise ValueError('bad')\nfail()",
    "is_interrupted": "raise KeyboardInterrupt",
    "is_killed": "sys.stdout.flush(); import os; os.kill(os.getpid(), 15)",
    "is_no_python": "def",
}


def write(path, source):
    path.parent.mkdir(exist_ok=True)
    path.write_text(textwrap.dedent(source))
    return path


@pytest.mark.parametrize("ending", ENDINGS)
def test_a_script_is_run_as_python_runs_it(ending, tmp_path):
    write(tmp_path / "a b/sibling.py", "")
    write(tmp_path / "a b/script.py", LOOKING + ENDINGS[ending])
    command = ["a b/script.py", "--memory", "x", "-m", "--", "--pic", "-h"]
    got, wanted = (
        ebbtide_run("--memory=2GiB", *command, cwd=tmp_path),
        python(*command, cwd=tmp_path),
    )
    assert got[:3] == wanted[:3]
    assert (wanted.status == -signal.SIGINT) == (ending == "is_interrupted")


@pytest.mark.parametrize("command", [["-m", "tool"], ["-m", "missing"], ["tool"]])
def test_so_are_a_module_and_a_folder(command, tmp_path):
    for folder in (tmp_path, tmp_path / "tool"):
        write(folder / "sibling.py", "")
    write(tmp_path / "tool/__main__.py", LOOKING + ENDINGS["raises"])
    command = [*command, "--path", "--", "-m"]
    assert ebbtide_run(*command, cwd=tmp_path)[:3] == python(*command, cwd=tmp_path)[:3]


def test_a_file_from_windows(tmp_path):
    (script := tmp_path / "script.py").write_bytes("\ufeffprint('é')\r\n".encode())
    assert ebbtide_run(script).stdout == "é\n"


@pytest.mark.parametrize(
    ("command", "status", "words"),
    [
        ([], 1, "name a script or a module"),
        (["missing.py"], 2, "cannot open .*missing.py: No such file"),
        (["--picture", "no/step.svg", "script.py"], 1, "needs a folder that exists"),
        pytest.param(["--memory", "8", "script.py"], 1, "only 8 B", marks=pytest.mark.thorough),
    ],
)
def test_bad_input(command, status, words, tmp_path):
    write(tmp_path / "script.py", "import torch")
    outcome = ebbtide_run(*command, cwd=tmp_path)
    assert outcome.status == status
    assert re.fullmatch(f"ebbtide run: .*{words}.*\n", outcome.stderr)


def test_the_session_opens_with_the_scripts_pytorch_and_refuses_another(tmp_path):
    source = """
        import os
        os.environ["OMP_NUM_THREADS"] = "1"
        import ebbtide
        import torch
        print(torch.get_num_threads())
        model = torch.nn.Linear(512, 512)
        optimizer = torch.optim.SGD(model.parameters())
        for _ in range(3):
            model(torch.ones(512)).sum().backward()
            model(torch.ones(512)).sum().backward()
            optimizer.step()
        os.chdir("/")
        ebbtide.Session("2GiB")
    """
    outcome = ebbtide_run("--picture", "step.svg", write(tmp_path / "s.py", source), cwd=tmp_path)
    assert (outcome.status, outcome.stdout) == (1, "1\n")
    assert re.match(
        r"ebbtide: using [\d.]+ [MGT]iB of RAM, 80% of what is available", outcome.stderr
    )
    assert "ebbtide.Error: this program opens a session of its own" in outcome.stderr
    assert "in 3 steps" in outcome.stderr
    assert "<svg" in (tmp_path / "step.svg").read_text()


def test_the_default_budget_is_a_share_of_what_is_available(monkeypatch):
    def budget_bytes(ranks):
        monkeypatch.setenv("LOCAL_WORLD_SIZE", str(ranks))
        with ebbtide.Session() as session:
            return session.report().budget_bytes

    with ebbtide.Session("80%") as session:
        most_bytes = session.report().budget_bytes
    assert 0.8 * status_bytes("RssAnon") < budget_bytes(1) <= most_bytes
    assert budget_bytes(4) <= most_bytes / 4 + 1


@pytest.mark.thorough
def test_a_long_first_step_shows_progress_on_a_terminal(tmp_path):
    source = """
        import time, torch
        model = torch.nn.Linear(4, 4)
        optimizer = torch.optim.SGD(model.parameters())
        model(torch.ones(4)).sum().backward()
        time.sleep(5)
        optimizer.step()
    """
    ours, theirs = pty.openpty()
    termios.tcsetwinsize(theirs, (24, 80))
    command = [sys.executable, "-m", "ebbtide", "run", write(tmp_path / "s.py", source)]
    subprocess.run(command, stderr=theirs, check=True)
    assert b"recording the first step, 00:0" in os.read(ours, 1 << 16)
    os.close(ours), os.close(theirs)


@pytest.mark.thorough
def test_the_example_gives_its_weights_in_a_quarter_of_the_memory(tmp_path):
    def train(launch, *options, width=768):
        arguments = ["--steps", 3, "--width", width, "--output", tmp_path / "model.pt"]
        outcome = succeeded(launch(*options, EXAMPLES / "train.py", *arguments))
        return outcome, torch.load(tmp_path / "model.pt")

    base_bytes = train(python, width=8)[0].peak_bytes
    plain, wanted = train(python)
    budget_bytes = base_bytes + (plain.peak_bytes - base_bytes) // 4
    assert plain.peak_bytes - base_bytes > 1200 * MIB
    paged, got = train(ebbtide_run, "--memory", budget_bytes)
    assert paged.stdout == plain.stdout
    assert is_same(got, wanted)
    assert paged.peak_bytes <= budget_bytes


@pytest.mark.thorough
def test_the_loss_in_slices(tmp_path):
    source = """
        import torch, transformers
        torch.manual_seed(0)
        config = transformers.GPT2Config(vocab_size=64, n_embd=8, n_layer=1, n_head=1)
        tokens = torch.randint(64, (2, 8))
        output = transformers.GPT2LMHeadModel(config)(tokens, labels=tokens)
        print(output.loss.item(), torch.is_tensor(output.logits))
    """
    script = write(tmp_path / "s.py", source)
    wanted, _ = succeeded(python(script)).stdout.split()
    loss, has_logits = succeeded(ebbtide_run("--chunk-loss", script)).stdout.split()
    assert (float(loss), has_logits) == (pytest.approx(float(wanted), abs=1e-5), "False")


@pytest.mark.thorough
def test_two_ranks_under_torchrun(tmp_path):
    source = """
        import torch, torch.distributed as dist
        dist.init_process_group("gloo")
        torch.manual_seed(dist.get_rank())
        layers = torch.nn.Sequential(*(torch.nn.Linear(256, 256) for _ in range(4)))
        model = torch.nn.parallel.DistributedDataParallel(layers)
        optimizer = torch.optim.Adam(model.parameters())
        for _ in range(3):
            model(torch.randn(4, 256)).square().mean().backward()
            optimizer.step()
        if dist.get_rank() == 0:
            print([weight.double().sum().item() for weight in model.parameters()])
        dist.destroy_process_group()
    """
    write(tmp_path / "job.py", source)
    torchrun = (
        "-m",
        "torch.distributed.run",
        "--standalone",
        "--local-addr=127.0.0.1",
        "--nproc-per-node=2",
    )
    wanted = succeeded(python(*torchrun, "-m", "job", cwd=tmp_path))
    got = succeeded(
        python(*torchrun, "-m", "ebbtide", "run", "--memory", "40%", "-m", "job", cwd=tmp_path)
    )
    assert got.stdout == wanted.stdout != ""
    assert got.stderr.count("in 3 steps") == 1


COMPILING = """
import sys, torch, transformers
torch.manual_seed(0)
width, folder = int(sys.argv[1]), sys.argv[2]
model = transformers.GPT2LMHeadModel(transformers.GPT2Config(
    vocab_size=512, n_positions=128, n_embd=width, n_layer=6, n_head=4, use_cache=False))
rows = [{"input_ids": row, "labels": row} for row in torch.randperm(512).view(4, 128)]
arguments = transformers.TrainingArguments(
    folder, torch_compile=True, use_cpu=True, max_steps=3, per_device_train_batch_size=1,
    save_strategy="no", report_to=[], disable_tqdm=True)
transformers.Trainer(model, arguments, train_dataset=rows).train()
torch.save(model.state_dict(), folder + "/model.pt")
"""


@pytest.mark.thorough
def test_a_trainer_that_compiles_its_model(tmp_path):
    def train(launch, *options, width=1024):
        script = write(tmp_path / "s.py", COMPILING)
        outcome = succeeded(launch(*options, script, width, tmp_path))
        return outcome.peak_bytes, torch.load(tmp_path / "model.pt")

    base_bytes, _ = train(python, width=8)
    plain_bytes, wanted = train(python)
    budget_bytes = base_bytes + 250 * MIB  # for 290 MiB of weights
    assert plain_bytes > base_bytes + 1000 * MIB
    peak_bytes, got = train(ebbtide_run, "--memory", budget_bytes)
    assert is_same(got, wanted)
    assert peak_bytes <= budget_bytes
