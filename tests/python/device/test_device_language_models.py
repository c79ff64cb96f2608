"""The loss in slices and our experts, in models of transformers that are paged on a device."""

import ebbtide.hf
import pytest
import torch
from gpu_training import VOCABULARY, assert_same_as_plain, llama, loss_of, one_pass
from transformers import MixtralConfig, MixtralForCausalLM

pytestmark = pytest.mark.thorough


def chunked():
    ebbtide.hf.chunk_loss(model := llama(tie_word_embeddings=True))
    return model


def in_bf16(model):
    with torch.autocast("cuda", torch.bfloat16):
        loss = loss_of(model)
    loss.backward()
    return loss


def mixtral():
    config = MixtralConfig(
        vocab_size=VOCABULARY,
        hidden_size=32,
        intermediate_size=64,
        num_hidden_layers=4,
        num_attention_heads=2,
        num_key_value_heads=2,
        num_local_experts=4,
        use_cache=False,
        experts_implementation="ebbtide",
    )
    return MixtralForCausalLM(config)


@pytest.mark.parametrize("run", [one_pass, in_bf16])
@pytest.mark.parametrize("make_model", [chunked, mixtral])
def test_paging_changes_no_bit(make_model, run):
    report = assert_same_as_plain(make_model, run, share=0.5, steps=2)
    assert report.parameters.to_host_bytes > 0
