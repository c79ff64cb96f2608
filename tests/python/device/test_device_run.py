"""`ebbtide run` takes on the GPU to which its script sends a model."""

import re
import sys

import pytest
from launching import EXAMPLES, python, succeeded
from safetensors.torch import load_file
from training import assert_same_tensors

sys.path.append(str(EXAMPLES.parent / "tests/python/integrations"))
from test_stacks import pretrained  # noqa: F401

pytestmark = pytest.mark.thorough

ON_THE_RIG = ("-c", "import rig; rig.main()")
OFFLINE = {"HF_HUB_OFFLINE": "1", "USE_HUB_KERNELS": "NO"}
RUN = (*ON_THE_RIG, "-m", "ebbtide", "run")


def test_a_stock_trainer_with_a_model_that_is_larger_than_the_gpu(pretrained, tmp_path):  # noqa: F811
    def train(folder, *launch, **variables):
        for steps in (2, 4):
            script = [EXAMPLES / "stacks/trainer.py", tmp_path / folder, "--model", pretrained[512]]
            outcome = succeeded(python(*launch, *script, "--steps", steps, **OFFLINE, **variables))
        return outcome, load_file(tmp_path / folder / "final/model.safetensors")

    _, wanted = train("plain", *ON_THE_RIG)
    outcome, got = train("run", *RUN, RIG_DEVICE_MIB="180")
    assert_same_tensors(got, wanted)
    assert re.search(r"ebbtide: using 16\d MiB of cuda:0, 90% of what is free", outcome.stderr)
    assert "overshot" not in outcome.stderr


@pytest.mark.parametrize(
    "making",
    [
        "torch.nn.Linear(512, 512, device='cuda')",
        "torch.nn.Linear(512, 512).cuda()",
        "torch.nn.Linear(512, 512, device='meta').to_empty(device='cuda')",
    ],
)
def test_each_way_to_the_gpu(making, tmp_path):
    (script := tmp_path / "script.py").write_text(
        f"import torch\n{making}(torch.ones(512, device='cuda')).sum().backward()"
    )
    outcome = succeeded(python(*RUN, "--device-memory", "64MiB", script))
    assert "budget 64 MiB" in outcome.stderr
