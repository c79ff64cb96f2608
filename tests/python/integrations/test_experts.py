"""transformers' models with experts_implementation="ebbtide"."""

import ebbtide
import ebbtide.hf
import peft
import pytest
import torch
import transformers
from budgets import MIB, tight_session, within_budget
from torch import nn
from training import VOCABULARY, assert_same_tensors, update
from transformers.integrations.moe import use_experts_implementation

TOKENS = torch.randint(VOCABULARY, (2, 9), generator=torch.Generator().manual_seed(0))
thorough = pytest.mark.thorough


def language_model(kind="mixtral", *, width=16, expert_width=24, experts=5, **options):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(
        kind,
        vocab_size=VOCABULARY,
        hidden_size=width,
        intermediate_size=expert_width,
        moe_intermediate_size=expert_width,
        num_hidden_layers=1,
        num_attention_heads=2,
        num_key_value_heads=2,
        num_local_experts=experts,
        num_experts_per_tok=2,
        initializer_range=0.3,
        **options,
    )
    model = transformers.AutoModelForCausalLM.from_config(config, experts_implementation="ebbtide")
    return model.train()


def one_pass(model, tokens=TOKENS):
    output = model(tokens, labels=tokens)
    output.loss.backward()
    gradients = {name: weight.grad for name, weight in model.named_parameters()}
    model.zero_grad()
    return output.loss, output.logits, gradients


def assert_same_as_stock(model, tokens=TOKENS):
    got = one_pass(model, tokens)
    model.set_experts_implementation("eager")
    torch.testing.assert_close(got, one_pass(model, tokens), rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("kind", ["mixtral", "qwen3_moe"])
@pytest.mark.parametrize("length", [2, 9], ids=["idle experts", "busy experts"])
def test_outputs_and_gradients_are_the_stock_ones(kind, length):
    assert_same_as_stock(language_model(kind, output_router_logits=True), TOKENS[:1, :length])


@pytest.mark.parametrize("reentrant", [False, pytest.param(True, marks=thorough)])
def test_under_gradient_checkpointing(reentrant):
    model = language_model()
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    assert_same_as_stock(model)


@pytest.mark.parametrize("trained", ["mlp.gate", "down_proj", "embed_tokens"])
def test_with_frozen_weights(trained):
    model = language_model()
    for name, weight in model.named_parameters():
        weight.requires_grad_(trained in name)
    assert_same_as_stock(model)


def test_lora_on_the_experts():
    targets = ["experts.gate_up_proj", "experts.down_proj"]
    config = peft.LoraConfig(target_modules=[], target_parameters=targets, init_lora_weights=False)
    assert_same_as_stock(peft.get_peft_model(language_model(), config))


@thorough
def test_in_a_compiled_model():
    (model := language_model()).compile(backend="aot_eager")
    assert_same_as_stock(model)


def test_generation():
    model = language_model().eval()
    options = {"max_new_tokens": 3, "output_logits": True, "return_dict_in_generate": True}
    with torch.inference_mode():
        got = model.generate(TOKENS, **options).logits
    model.set_experts_implementation("eager")
    torch.testing.assert_close(got, model.generate(TOKENS, **options).logits, rtol=1e-4, atol=1e-5)


def bare_experts(**layout):
    @use_experts_implementation(**layout)
    class Experts(nn.Module):
        def __init__(self, config):
            super().__init__()
            self.num_experts, self.act_fn = 3, nn.GELU()
            self.up_proj, self.gate_up_proj, self.down_proj = (
                nn.Parameter(
                    torch.randn(3, *shape[:: 1 if layout.get("is_transposed") else -1]) / 3
                )
                for shape in [(8, 4), (8, 8), (4, 8)]
            )
            delattr(self, "up_proj" if layout.get("has_gate", True) else "gate_up_proj")

    torch.manual_seed(0)
    return Experts(transformers.PreTrainedConfig(experts_implementation="ebbtide"))


def routed_tokens():
    x, weights = torch.randn(6, 8, requires_grad=True), torch.rand(6, 2, requires_grad=True)
    return x, torch.rand(6, 3).topk(2).indices, weights


@pytest.mark.parametrize(
    ("layout", "autocast"),
    [({"is_transposed": True}, False), ({"has_gate": False}, False), ({}, True)],
)
def test_other_layouts_and_autocast(layout, autocast):
    experts, results = bare_experts(**layout), []
    x, indices, weights = routed_tokens()
    for implementation in ("ebbtide", "batched_mm"):
        experts.config._experts_implementation = implementation
        with torch.autocast("cpu", torch.bfloat16, enabled=autocast):
            y = experts(x, indices, weights)
        results.append((y, torch.autograd.grad(y.sin().sum(), (x, weights, *experts.parameters()))))
    tolerance = 0.03 if autocast else 1e-5
    torch.testing.assert_close(*results, rtol=tolerance, atol=tolerance)


def test_a_models_own_gate_is_used():
    experts, inputs = bare_experts(), routed_tokens()
    experts.act_fn, experts._apply_gate = nn.SiLU(), lambda product: product[:, ::2].sin()
    got = experts(*inputs)
    experts.config._experts_implementation = "batched_mm"
    torch.testing.assert_close(got, experts(*inputs))


@pytest.mark.parametrize(
    ("attribute", "value", "words"),
    [
        ("has_bias", True, "biases"),
        ("has_post_expert_norm", True, "norm"),
        ("act_fn", nn.PReLU(), "act_fn.weight"),
        ("_is_expert_parallel", True, "ranks"),
    ],
)
def test_experts_that_do_more_are_refused(attribute, value, words):
    setattr(experts := bare_experts(), attribute, value)
    with pytest.raises(ebbtide.Error, match=words):
        experts(*routed_tokens())


def test_weights_that_change_before_backward_are_noticed():
    y = (experts := bare_experts())(*routed_tokens())
    nn.init.zeros_(experts.down_proj)
    with pytest.raises(RuntimeError, match="inplace"):
        y.sum().backward()


def test_an_ample_budget_changes_no_bit():
    wanted = one_pass(language_model(expert_width=256))
    with ebbtide.Session("80%") as session:
        session.attach(model := language_model(expert_width=256))
        torch.testing.assert_close(one_pass(model), wanted, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("room_mib", "micro_batches", "options"),
    [
        (16, 1, {}),
        pytest.param(16, 1, {"overlap": True}, marks=thorough),
        pytest.param(48, 1, {"in_backward": True}, marks=thorough),
        pytest.param(80, 2, {}, marks=thorough),
    ],
)
def test_a_stack_larger_than_the_budget_trains_within_it(room_mib, micro_batches, options):
    """The two stacks have 32 and 16 MiB."""

    def prepare(session=None):
        model = language_model(width=64, expert_width=2048, experts=32)
        optimizer = ebbtide.AdamW(model.parameters(), **options)
        if session:
            session.attach(model, optimizer)
        return model, optimizer

    def train(model, optimizer):
        for _ in range(2):
            for _ in range(micro_batches):
                model(TOKENS, labels=TOKENS).loss.backward()
            optimizer.step() if "in_backward" in options else update(model, optimizer)
        return model

    wanted = train(*prepare())
    with tight_session(room_mib) as session:
        prepared = prepare(session)
        with within_budget(session):
            got = train(*prepared)
    assert session.report().parameters.read_bytes > 48 * MIB
    assert_same_tensors(got.state_dict(), wanted.state_dict())
