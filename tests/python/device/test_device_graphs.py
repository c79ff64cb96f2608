"""What Inductor's code does and `aot_eager`'s never: write to a tensor that has been away."""

import ebbtide
import torch
from ebbtide._hooks.graphs import program
from ebbtide._hooks.graphs.run import Run
from ebbtide._pager import paging
from torch import nn

PAUSE = "    wait(weight)\n" * 40
SOURCE = f"""
def call(args):
    weight, = args
    total = ones_like(weight)
{PAUSE}    total.add_(1)
{PAUSE}    copy = total.clone()
    return (copy,)
"""


class Generated(nn.Linear):
    def forward(self):
        tracker = paging.pager
        run = Run(tracker, tracker._saver, tracker._hold_weights, [self.weight], ())
        variables = {"ones_like": torch.ones_like, "wait": lambda _: torch.cuda.synchronize()}
        steps = program.cut(SOURCE, "call", "<test>")
        return run.in_steps(steps, variables, [self.weight], lambda *_: None)[0]


def test_a_write_between_two_absences_is_kept():
    with ebbtide.Session("80%", device_memory="64MiB") as session:
        model = nn.ModuleList([Generated(64, 64)])
        session.attach(model, policy=ebbtide.Policy(swap_layers="all"))
        assert model[0]().eq(2).all()
        assert session.report().device.activations.to_device_bytes == 2 * model[0].weight.nbytes
