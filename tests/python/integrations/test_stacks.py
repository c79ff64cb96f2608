"""The examples for other people's training stacks train, save and resume within a budget."""

import pytest
import transformers
from budgets import MIB
from launching import EXAMPLES, ebbtide_run, python, succeeded
from safetensors.torch import load_file
from tokenizers import Tokenizer, models, pre_tokenizers, trainers
from training import assert_same_tensors

pytestmark = pytest.mark.thorough

NEEDS = {
    "trainer": "transformers",
    "trl_sft": "trl",
    "trl_dpo": "trl",
    "embeddings": "sentence_transformers",
    "lightning_module": "lightning",
}
IN_A_SESSION = """
import os, runpy, sys, ebbtide
session = ebbtide.Session(sys.argv[1])
del sys.argv[:2]
sys.path[0] = os.path.dirname(sys.argv[0])
runpy.run_path(sys.argv[0], run_name="__main__")
"""


@pytest.fixture(scope="module")
def pretrained(tmp_path_factory):
    """Folders by width. The wide model has 195 MiB of weights, and takes four times that."""
    words = Tokenizer(models.WordLevel(unk_token="?"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    learner = trainers.WordLevelTrainer(vocab_size=512, special_tokens=["?", "</s>"])
    words.train([str(EXAMPLES / "opticks.txt")], learner)
    special = {"eos_token": "</s>", "pad_token": "</s>"}
    folders = {width: tmp_path_factory.mktemp("model") for width in (8, 512)}
    for width, folder in folders.items():
        config = transformers.GPT2Config(
            vocab_size=512, n_positions=128, n_embd=width, n_layer=16, n_head=4, eos_token_id=1
        )
        transformers.GPT2LMHeadModel(config).save_pretrained(folder)
        tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words, **special)
        tokenizer.save_pretrained(folder)
    return folders


@pytest.mark.parametrize("name", NEEDS)
def test_a_stack(name, pretrained, tmp_path):
    pytest.importorskip(NEEDS[name])

    def train(folder, *launch, width=512):
        """Two steps, and in a new process two more. Gives the peak and the weights."""
        start, *options = launch
        command = [*options, EXAMPLES / f"stacks/{name}.py", tmp_path / folder]
        runs = [
            succeeded(
                start(*command, "--model", pretrained[width], "--steps", n, HF_HUB_OFFLINE="1")
            )
            for n in (2, 4)
        ]
        weights = load_file(tmp_path / folder / "final/model.safetensors")
        return max(run.peak_bytes for run in runs), weights

    base_bytes, _ = train("base", python, width=8)
    plain_bytes, wanted = train("plain", python)
    budget_bytes = base_bytes + 200 * MIB
    assert plain_bytes > base_bytes + 700 * MIB
    for folder, launch in {
        "run": (ebbtide_run, "--memory", budget_bytes),
        "session": (python, "-c", IN_A_SESSION, budget_bytes),
    }.items():
        peak_bytes, got = train(folder, *launch)
        assert_same_tensors(got, wanted)
        assert (peak_bytes - budget_bytes) // MIB < 0, folder
