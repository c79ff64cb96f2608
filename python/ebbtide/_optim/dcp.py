"""Lets a distributed checkpoint without master weights load into an optimizer that has them.

`torch.distributed.checkpoint` fills a `state_dict` in place, and refuses one with an entry that the
checkpoint lacks. The entry cannot be left out: a checkpoint that has it would then lose it unseen.
"""

import sys
from typing import Any

from .._base.patches import replace_for_good
from .._base.ranks import local
from .._pager import paging


def let_masters_be_missing() -> None:
    if planner := sys.modules.get("torch.distributed.checkpoint.default_planner"):
        replace_for_good(planner, "create_default_local_load_plan", _plan_without_masters)


def _plan_without_masters(
    stock: Any, state_dict: dict[str, Any], metadata: Any, *args: Any, **kwargs: Any
) -> Any:
    saved, wanted = metadata.state_dict_metadata, dict(state_dict)
    for key in state_dict:
        owner, _, name = key.rpartition(".")
        if name == "master" and key not in saved and f"{owner}.exp_avg_sq" in saved:
            paging.zero(local(wanted.pop(key)))  # it then starts from the weight
    return stock(wanted, metadata, *args, **kwargs)
