"""Has `torch.distributed.checkpoint` cope with missing master weights, and with packed state.

It fills a `state_dict` in place, and refuses one with an entry that the checkpoint lacks. The entry
cannot be left out: a checkpoint that has it would then lose it unseen.
"""

import sys
from collections import defaultdict
from types import SimpleNamespace
from typing import Any

from .._base import torch_private
from .._base.patches import replace_for_good
from .._base.ranks import local
from .._pager import paging
from .state import unpacked_names


def prepare() -> None:
    if planner := sys.modules.get("torch.distributed.checkpoint.default_planner"):
        replace_for_good(planner, "create_default_local_load_plan", _plan_without_masters)
    if loader := sys.modules.get("torch.distributed.checkpoint.state_dict"):
        replace_for_good(loader, torch_private.UNFLATTEN_STATE, _unflatten_by_unpacked_names)


def _unflatten_by_unpacked_names(stock: Any, optim: Any, *args: Any, **kwargs: Any) -> Any:
    """It looks in a flat `state_dict` for the names that it finds in the optimizer's own state."""
    states = {key: state for key, state in optim.state.items() if isinstance(state, dict)}
    if all(unpacked_names(state) == list(state) for state in states.values()):
        return stock(optim, *args, **kwargs)
    names = {key: dict.fromkeys(unpacked_names(state)) for key, state in states.items()}
    seen = SimpleNamespace(param_groups=optim.param_groups, state=defaultdict(dict, names))
    return stock(seen, *args, **kwargs)


def _plan_without_masters(
    stock: Any, state_dict: dict[str, Any], metadata: Any, *args: Any, **kwargs: Any
) -> Any:
    saved, wanted = metadata.state_dict_metadata, dict(state_dict)
    for key in state_dict:
        owner, _, name = key.rpartition(".")
        if name == "master" and key not in saved and f"{owner}.exp_avg_sq" in saved:
            paging.zero(local(wanted.pop(key)))  # it then starts from the weight
    return stock(wanted, metadata, *args, **kwargs)
