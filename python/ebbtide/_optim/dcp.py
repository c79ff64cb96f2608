"""Lets a distributed checkpoint without master weights load into an optimizer that has them.

`torch.distributed.checkpoint` fills a `state_dict` in place, and refuses one with an entry that the
checkpoint lacks. The entry cannot be left out: a checkpoint that has it would then lose it unseen.
"""

import functools
import sys
from typing import Any

from .._base.ranks import local
from .._pager import paging

_PLANNER = "torch.distributed.checkpoint.default_planner"


def let_masters_be_missing() -> None:
    if _PLANNER in sys.modules:
        _wrap_planner()


@functools.cache
def _wrap_planner() -> None:
    planner: Any = sys.modules[_PLANNER]
    plan = planner.create_default_local_load_plan

    @functools.wraps(plan)
    def plan_without_masters(
        state_dict: dict[str, Any], metadata: Any, *args: Any, **kwargs: Any
    ) -> Any:
        saved, wanted = metadata.state_dict_metadata, dict(state_dict)
        for key in state_dict:
            owner, _, name = key.rpartition(".")
            if name == "master" and key not in saved and f"{owner}.exp_avg_sq" in saved:
                paging.zero(local(wanted.pop(key)))  # it then starts from the weight
        return plan(wanted, metadata, *args, **kwargs)

    planner.create_default_local_load_plan = plan_without_masters
