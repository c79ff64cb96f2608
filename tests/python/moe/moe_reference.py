"""The rules of docs/reference/moe.md in plain loops and float64, sharing no product code."""

import math

import torch

DTYPES = [torch.float32, torch.bfloat16, torch.float16]


class TooCloseError(Exception):
    """Rounding decides between two groups, so there is no one right answer."""


def assert_close(got, wanted):
    """To within the rounding of `got`'s type."""
    eps = torch.finfo(got.dtype).eps
    torch.testing.assert_close(
        got.double(), wanted.double(), rtol=max(eps, 1e-5), atol=1e-5, equal_nan=True
    )


def ranked(values, among=None):
    """Places by falling value, with NaN first and ties in order."""
    among = range(len(values)) if among is None else among
    return sorted(among, key=lambda i: (0, 0, i) if math.isnan(values[i]) else (1, -values[i], i))


def scores_of(logits, options):
    if options.get("score_function") == "sigmoid":
        return 1 / (1 + torch.exp(-logits))
    return logits.softmax(1) if options.get("use_pre_softmax") else logits


def experts_in_best_groups(scores, options):
    groups, chosen = options["num_groups"], options["group_topk"]
    size = len(scores) // groups
    members = [range(g * size, (g + 1) * size) for g in range(groups)]
    leaders = [[scores[e] for e in ranked(scores, m)[: options["topk"] // chosen]] for m in members]
    totals = [sum(values) for values in leaders]
    order = ranked(totals)
    is_exact = all(score * 8 % 1 == 0 for score in scores if math.isfinite(score))
    for winner in order[:chosen]:
        for loser in order[chosen:]:
            if abs(totals[winner] - totals[loser]) < 1e-6 * abs(totals[winner]) and not (
                is_exact or leaders[winner] == leaders[loser]
            ):
                raise TooCloseError
    return [e for g in order[:chosen] for e in members[g]]


def choose(logits, options):
    """The indices, and the weights before any drop, which follow `logits` in autograd."""
    (tokens, experts), topk = logits.shape, options["topk"]
    scores = scores_of(logits, options)
    bias = options.get("expert_bias")
    choices = []
    for row in (scores if bias is None else scores + bias).tolist():
        among = experts_in_best_groups(row, options) if options.get("num_groups") else None
        choices.append(ranked(row, among)[:topk])
    indices = torch.tensor(choices, dtype=torch.int64).view(tokens, topk)
    weights = scores.gather(1, indices)
    if options.get("score_function") == "sigmoid":
        weights = weights / (weights.sum(1, keepdim=True) + 1e-20) if topk > 1 else weights
    elif not options.get("use_pre_softmax"):
        weights = weights.softmax(1)
    if options.get("fix_router"):
        indices = torch.arange(tokens * topk).view(tokens, topk) % experts
    return indices, weights * options.get("scaling_factor", 1)


def lay_out(indices, weights, experts, options):
    """`kept`, and for each row (expert, token, choice), with None as a filler's choice."""
    tokens, topk = indices.shape
    capacity = tokens
    if "capacity_factor" in options:
        capacity = min(tokens, math.ceil(tokens * topk / experts * options["capacity_factor"]))
    slot_experts, slot_weights = indices.flatten().tolist(), weights.flatten().tolist()
    kept, rows = torch.zeros(tokens, topk, dtype=torch.bool), []
    for expert in range(experts):
        slots = [slot for slot, owner in enumerate(slot_experts) if owner == expert]
        routed = {slot // topk for slot in slots}
        if options.get("drop_policy") != "position":
            slots = ranked(slot_weights, slots)
        kept.view(-1)[slots[:capacity]] = True
        entries = [divmod(slot, topk) for slot in slots[:capacity]]
        if options.get("pad_to_capacity"):
            fillers = [(token, None) for token in range(tokens) if token not in routed]
            entries += fillers[: capacity - len(entries)]
        rows += [(expert, token, choice) for token, choice in sorted(entries)]
    return kept, rows


def unpermute(values, weights, rows):
    total = values.new_zeros(len(weights), values.shape[1]) + 0 * (values.sum() + weights.sum())
    for row, (_, token, choice) in enumerate(rows):
        if choice is not None:
            total[token] += weights[token, choice] * values[row]
    return total


def random_options(rng):
    """The number of experts, and valid options of `route`."""
    groups, size = rng.randint(1, 4), rng.choice([1, 2, 3, 5, 9])
    experts = groups * size
    options = {"topk": rng.randint(1, min(experts, 10))}
    if rng.random() < 0.4:
        chosen = rng.randint(1, groups)
        options = {"topk": rng.randint(chosen, chosen * size)}
        options |= {"num_groups": groups, "group_topk": chosen}
    options |= rng.choice([{}, {"use_pre_softmax": True}, {"score_function": "sigmoid"}])
    if "score_function" in options and rng.random() < 0.5:
        options["expert_bias"] = torch.tensor([rng.choice([0, 0.25, -9]) for _ in range(experts)])
    if rng.random() < 0.3:
        options["scaling_factor"] = rng.choice([2.5, 0.5, -1.0])
    if rng.random() < 0.6:
        options["capacity_factor"] = rng.choice([0.01, 0.5, 1.0, 1.1, 2.0, 100])
        options["drop_policy"] = rng.choice(["probs", "position"])
        options["pad_to_capacity"] = rng.random() < 0.4
    options["fix_router"] = rng.random() < 0.1
    return experts, options


def random_logits(rng, experts, dtype):
    """Eighths, which every type holds exactly: often few values, so that ties abound."""
    tokens = rng.choice([0, 1, 2, 7, 16, 17, 35])
    values = rng.sample(range(-40, 41), rng.choice([1, 2, 3, 81]))
    logits = [rng.choice(values) / 8 for _ in range(tokens * experts)]
    return torch.tensor(logits, dtype=dtype).view(tokens, experts)
