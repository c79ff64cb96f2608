"""Models that are compiled as a whole, on a device."""

import functools

import torch
from gpu_training import LanguageModel, accumulated, assert_same_as_plain, llama, small_model
from registry import case
from torch._dynamo.utils import counters


def compiled(make_model=small_model, **options):
    return torch.compile(make_model(), backend="aot_eager", **options)


whole = functools.partial(compiled, fullgraph=True)


@case(True, thorough=(False,))
def a_model_that_is_compiled_as_a_whole(overlap):
    report = assert_same_as_plain(whole, share=0.4, overlap=overlap)
    assert all(role.to_device_bytes > 0 for role in (report.parameters, report.activations))
    compiled_count = counters["stats"]["unique_graphs"]
    assert_same_as_plain(whole, accumulated, share=0.6, overlap=overlap, steps=2)
    assert_same_as_plain(whole, share=20, overlap=overlap, steps=6)  # the session comes to rest
    assert counters["stats"]["unique_graphs"] == compiled_count


class Broken(LanguageModel):
    def forward(self, tokens):
        return super().forward(tokens) + self.eagerly() + self.head.weight.mean()

    @torch.compiler.disable
    def eagerly(self):
        first = self.layers[0].mlp
        return first(first.down.weight.T[:2]).sum()


@case(thorough=True)
def code_at_a_graph_break_uses_weights_that_have_left():
    make_model = functools.partial(compiled, functools.partial(small_model, Broken))
    assert_same_as_plain(make_model, share=0.4, overlap=True)


@case(thorough=True)
def a_compiled_llama():
    assert_same_as_plain(functools.partial(compiled, llama), share=0.4, overlap=True)
