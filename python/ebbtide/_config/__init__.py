"""A session and a policy, from the settings that people have for other tools."""

import argparse
import os
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

from .._base.errors import StorageError
from .._pager.policy import Policy, Size
from .._session import Session
from . import deepspeed, megatron
from .translation import Translation


def from_deepspeed(
    config: str | os.PathLike[str] | Mapping[str, Any], /, memory: Size, **session_options: Any
) -> tuple[Session, Policy]:
    """Open a session, and make the policy for its `attach`, from DeepSpeed's configuration.

    One warning names the keys that have no effect. A value that cannot be used is a ValueError
    that names its key.

    Args:
        config: A JSON file, or its contents as a dict.
        memory: The session's budget, for which DeepSpeed has no setting.
        session_options: Other arguments of `Session`. They take precedence over the file.
    """
    return _open(deepspeed.translate(config), memory, session_options)


def from_megatron(
    args: str | Sequence[str] | argparse.Namespace,
    /,
    memory: Size,
    *,
    stage: int | None = None,
    **session_options: Any,
) -> tuple[Session, Policy]:
    """Open a session, and make the policy for its `attach`, from Megatron's or MindSpeed's options.

    One warning names the options that have no effect. A value that cannot be used is a ValueError
    that names its option.

    Args:
        args: A list such as `sys.argv[1:]`, parsed arguments, or the text of one command.
        memory: The session's budget, for which Megatron has no option.
        stage: This process's pipeline stage. Needed if there are several.
        session_options: Other arguments of `Session`.
    """
    return _open(megatron.translate(args, stage), memory, session_options)


def _open(
    translation: Translation, memory: Size, own_options: dict[str, Any]
) -> tuple[Session, Policy]:
    taken = {name: value for name, value in translation.session.items() if name not in own_options}
    overridden = [translation.origins[name] for name in translation.session if name not in taken]
    if unused := dict.fromkeys([*overridden, *translation.unused]):
        # First, so that no session stays open if the user has made warnings errors.
        warnings.warn(f"These have no effect in Ebbtide: {', '.join(unused)}", stacklevel=3)
    try:
        return Session(memory, **taken, **own_options), translation.policy
    except (StorageError, ValueError) as error:
        if not taken:
            raise
        origins = "; ".join(f"{name} is from {translation.origins[name]}" for name in taken)
        raise type(error)(f"{error} ({origins})") from None
