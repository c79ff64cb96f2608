"""ebbtide.hf.chunk_loss gives the model's own loss, or raises."""

import copy
import inspect
import pickle

import ebbtide
import ebbtide.hf
import peft
import pytest
import ranks
import torch
import transformers
from budgets import tight_session, within_budget
from ebbtide.hf import _sliced_loss
from hf_runs import trained, trainer_for
from torch import nn
from torch.nn import functional
from training import VOCABULARY

TOKENS = torch.randint(VOCABULARY, (2, 9), generator=torch.Generator().manual_seed(0))
LABELS = TOKENS.where(TOKENS % 4 != 0, -100)
thorough = pytest.mark.thorough


@pytest.fixture
def _small_slices(monkeypatch):
    """Several, of which the last is shorter."""
    monkeypatch.setattr(_sliced_loss, "_PYTORCHS_SLICE_BYTES", 4 * VOCABULARY * 5)
    monkeypatch.setattr(_sliced_loss, "_OWN_SLICE_BYTES", 0)
    monkeypatch.setattr(_sliced_loss, "_FEWEST_COLUMNS", VOCABULARY // 3 + 2)


def language_model(kind="llama", **options):
    torch.manual_seed(0)
    sizes = {
        "vocab_size": VOCABULARY,
        "hidden_size": 16,
        "intermediate_size": 16,
        "num_hidden_layers": 1,
        "num_attention_heads": 2,
        "num_key_value_heads": 2,
        "initializer_range": 0.3,  # so that the logits are far from even
        "pad_token_id": 0,
    }
    config = transformers.AutoConfig.for_model(kind, **sizes | options)
    return transformers.AutoModelForCausalLM.from_config(config).train()


def loss_and_gradients(model, *, autocast=False, labels=LABELS, **arguments):
    torch.manual_seed(0)
    with torch.autocast("cpu", torch.bfloat16, enabled=autocast):
        output = model(TOKENS, labels=labels, **arguments)
    (3 * output.loss).backward()
    gradients = {name: weight.grad for name, weight in model.named_parameters()}
    model.zero_grad()
    return output, gradients


def assert_same_when_chunked(model, *, tolerance=1e-5, **arguments):
    wanted, wanted_gradients = loss_and_gradients(model, **arguments)
    ebbtide.hf.chunk_loss(model)
    got, gradients = loss_and_gradients(model, **arguments)
    assert not isinstance(got.logits, torch.Tensor)
    torch.testing.assert_close(got.loss, wanted.loss, rtol=0, atol=tolerance, equal_nan=True)
    torch.testing.assert_close(gradients, wanted_gradients, rtol=tolerance, atol=tolerance)


@pytest.mark.usefixtures("_small_slices")
@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("llama", {"tie_word_embeddings": True}),
        ("gemma2", {"final_logit_softcapping": 1.5, "head_dim": 8}),
        ("phi", {}),  # whose head has a bias
        ("mixtral", {"output_router_logits": True, "router_aux_loss_coef": 0.5}),
        pytest.param("cohere", {"logit_scale": 0.3}, marks=thorough),
        pytest.param("granite", {"logits_scaling": 3.0}, marks=thorough),
        pytest.param("gpt2", {}, marks=thorough),
        pytest.param("opt", {"ffn_dim": 16, "word_embed_proj_dim": 16}, marks=thorough),
        pytest.param("bert", {"is_decoder": True}, marks=thorough),
        pytest.param("bart", {"decoder_layers": 1, "decoder_attention_heads": 2}, marks=thorough),
    ],
)
def test_the_loss_is_the_models_own(kind, options):
    model = language_model(kind, **options)
    if (bias := model.get_output_embeddings().bias) is not None:
        nn.init.normal_(bias)
    assert_same_when_chunked(model)


@pytest.mark.usefixtures("_small_slices")
@pytest.mark.parametrize("has_operator", [True, False])
@pytest.mark.parametrize(
    "arguments",
    [
        {"num_items_in_batch": torch.tensor(40)},
        {"shift_labels": LABELS.flip(1)},
        {"labels": TOKENS, "ignore_index": int(TOKENS[0, 3])},
        {"labels": torch.full_like(TOKENS, -100)},
        {"labels": torch.full_like(TOKENS, -100), "num_items_in_batch": 0},
    ],
    ids=["items", "shifted", "ignore_index", "all ignored", "no items"],
)
def test_the_arguments_of_the_loss_hold(arguments, has_operator, monkeypatch):
    if not has_operator:
        monkeypatch.delattr(torch.nn, "LinearCrossEntropyOptions", raising=False)
    assert_same_when_chunked(language_model(), **arguments)


@pytest.mark.skipif(not hasattr(nn, "LinearCrossEntropyOptions"), reason="an older PyTorch")
def test_pytorchs_operator_is_used(monkeypatch):
    monkeypatch.delattr(_sliced_loss, "_ByColumns")
    assert_same_when_chunked(language_model())


@pytest.mark.usefixtures("_small_slices")
@pytest.mark.parametrize("autocast", [False, True])
def test_bf16_agrees_within_its_rounding(autocast):
    model = language_model().to(torch.float32 if autocast else torch.bfloat16)
    assert_same_when_chunked(model, autocast=autocast, tolerance=0.03)


@pytest.mark.parametrize("is_wrapped_first", [False, True])
def test_lora_trains_under_a_frozen_head(is_wrapped_first):
    def with_lora(model):
        torch.manual_seed(0)
        return peft.get_peft_model(model, peft.LoraConfig("CAUSAL_LM", init_lora_weights=False))

    if is_wrapped_first:
        assert_same_when_chunked(with_lora(language_model()))
        return
    ebbtide.hf.chunk_loss(model := language_model())
    got, wanted = map(loss_and_gradients, map(with_lora, (model, language_model())))
    assert not isinstance(got[0].logits, torch.Tensor)
    torch.testing.assert_close(got[1], wanted[1])


def test_other_calls_get_their_logits():
    ebbtide.hf.chunk_loss(model := language_model())
    wanted = language_model()(TOKENS).logits
    assert torch.equal(model(TOKENS).logits, wanted)
    with torch.no_grad():
        assert torch.equal(model(TOKENS, labels=LABELS).logits, wanted)
    assert torch.equal(model.eval()(TOKENS, labels=LABELS).logits, wanted)
    assert inspect.signature(model.forward) == inspect.signature(language_model().forward)


@pytest.mark.parametrize(
    "use",
    [
        lambda logits: logits.argmax(-1),
        lambda logits: torch.softmax(logits, -1),
        lambda logits: logits[..., :3],
        lambda logits: logits[0, 0, 0],
        lambda logits: logits * torch.ones(1),
        lambda logits: logits.view(-1),
        lambda logits: functional.cross_entropy(logits.view(18, -1), TOKENS.flatten()),
    ],
)
def test_a_caller_that_needs_the_logits_is_told(use):
    ebbtide.hf.chunk_loss(model := language_model())
    with pytest.raises(ebbtide.Error, match="without chunk_loss"):
        use(model(TOKENS, labels=LABELS).logits)


def own_loss(logits, labels, smoothing=0.0, **_):
    rows = (logits[:, :-1] * 0.5).reshape(-1, logits.size(-1))
    return nn.CrossEntropyLoss(label_smoothing=smoothing)(rows, labels[:, 1:].flatten())


def test_a_loss_of_the_users_is_followed_or_refused():
    model = language_model()
    model.loss_function = own_loss
    assert_same_when_chunked(model)
    with pytest.raises(ebbtide.Error, match="smoothed"):
        model(TOKENS, labels=LABELS, smoothing=0.1)
    assert isinstance(model(TOKENS).logits, torch.Tensor)


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda model: model.lm_head.register_forward_hook(print), "hooks"),
        (lambda model: model.lm_head.register_full_backward_hook(print), "hooks"),
        (lambda m: peft.get_peft_model(m, peft.LoraConfig(target_modules=["lm_head"])), "lora"),
    ],
)
def test_a_head_that_does_more_is_refused(change, words):
    ebbtide.hf.chunk_loss(model := language_model())
    change(model)
    for call in (lambda: ebbtide.hf.chunk_loss(model), lambda: model(TOKENS, labels=LABELS)):
        with pytest.raises(ebbtide.Error, match=words):
            call()


def test_what_cannot_be_right_raises():
    for other in (nn.Linear(2, 2), language_model().model):
        with pytest.raises(ebbtide.Error, match="chunk_loss"):
            ebbtide.hf.chunk_loss(other)
    ebbtide.hf.chunk_loss(model := language_model("phi"))
    with pytest.raises(IndexError, match="out of the range"):
        model(TOKENS, labels=TOKENS + VOCABULARY)
    with pytest.raises(NotImplementedError, match="second derivative"):
        torch.autograd.grad(
            model(TOKENS, labels=LABELS).loss, model.lm_head.bias, create_graph=True
        )


def test_a_copy_trains_its_own_weights():
    ebbtide.hf.chunk_loss(model := language_model())
    ebbtide.hf.chunk_loss(unpickled := pickle.loads(pickle.dumps(model)))
    for other in (copy.deepcopy(model), unpickled):
        output, gradients = loss_and_gradients(other)
        assert not isinstance(output.logits, torch.Tensor)
        assert gradients["lm_head.weight"] is not None
    assert model.lm_head.weight.grad is None


@thorough
def test_a_compiled_model_is_compiled_once():
    model, graphs = language_model(), []
    wanted, wanted_gradients = loss_and_gradients(model)
    ebbtide.hf.chunk_loss(model)
    model.compile(backend=lambda graph, _: graphs.append(graph) or graph)
    counts = []
    for _ in range(3):
        got, gradients = loss_and_gradients(model)
        counts.append(len(graphs))
        assert not isinstance(got.logits, torch.Tensor)
        torch.testing.assert_close((got.loss, gradients), (wanted.loss, wanted_gradients))
    assert 0 < counts[0] == counts[2]


@thorough
@pytest.mark.parametrize("wrapper", ["DDP", "FSDP2"])
@ranks.case
def test_on_several_ranks(wrapper):
    from torch.distributed.fsdp import fully_shard

    def run(*, is_chunked):
        options = {"experts_implementation": "ebbtide" if is_chunked else "eager"}
        model = language_model("mixtral", **options)
        if wrapper == "DDP":
            model = nn.parallel.DistributedDataParallel(model, find_unused_parameters=True)
        else:
            for part in (*model.model.layers, model):
                fully_shard(part, mesh=torch.distributed.init_device_mesh("cpu", (2,)))
        if is_chunked:
            ebbtide.hf.chunk_loss(model)
        labels = LABELS.roll(torch.distributed.get_rank(), 1)
        output, gradients = loss_and_gradients(model, labels=labels)
        assert isinstance(output.logits, torch.Tensor) is not is_chunked
        return output.loss, [g if wrapper == "DDP" else g.to_local() for g in gradients.values()]

    torch.testing.assert_close(run(is_chunked=True), run(is_chunked=False))


@pytest.mark.parametrize("bf16", [False, pytest.param(True, marks=thorough)])
def test_the_trainer_trains_and_evaluates_without_logits(bf16, tmp_path):
    def run(chunk_loss):
        model, kinds = language_model(), set()
        model.register_forward_hook(lambda _, __, output: kinds.add(type(output.logits)))
        options = {"gradient_accumulation_steps": 2, "eval_strategy": "steps", "eval_steps": 3}
        trainer = trainer_for(model, tmp_path, own={"chunk_loss": chunk_loss}, bf16=bf16, **options)
        values = trained(trainer).values
        assert (torch.Tensor in kinds) is not chunk_loss
        return values, trainer.predict(trainer.eval_dataset).predictions

    tolerance = 0.03 if bf16 else 1e-5
    torch.testing.assert_close(run(True), run(False), rtol=tolerance, atol=tolerance)
    with pytest.raises(ValueError, match="label_smoothing_factor"):
        trainer_for(
            language_model(), tmp_path, own={"chunk_loss": True}, label_smoothing_factor=0.1
        )


@pytest.mark.parametrize("kind", ["llama", pytest.param("phi", marks=thorough)])
def test_logits_larger_than_the_budget_are_no_obstacle(kind, monkeypatch):
    """64 MiB of logits, in 32 MiB."""
    for name in ("_PYTORCHS_SLICE_BYTES", "_OWN_SLICE_BYTES"):
        monkeypatch.setattr(_sliced_loss, name, 2 << 20)
    tokens = torch.arange(512).view(8, 64)

    def train(session=None):
        ebbtide.hf.chunk_loss(model := language_model(kind, vocab_size=1 << 15))
        optimizer = ebbtide.AdamW(model.parameters(), overlap=True)
        if session:
            session.attach(model, optimizer)
        for _ in range(2):
            loss = model(tokens, labels=tokens).loss
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
        return loss.item()

    wanted = train()
    with tight_session(32) as session, within_budget(session):
        assert train(session) == wanted
