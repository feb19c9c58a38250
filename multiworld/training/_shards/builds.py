"""Finds the member whose mistake has made `build` raise on others.

`build` may communicate, and DDP's constructor raises on every rank if one rank's model differs. So
a member whose error may be another's fault stays, and all compare their failures in the next epoch.
Only members without a snapshot are ever blamed.
"""

import logging
import traceback
from collections.abc import Sequence
from typing import NamedTuple

from torch import nn
from torch.nn.parallel import DistributedDataParallel

import multiworld as mw
from multiworld.training._shards.majority import describe_difference, most_common, spec_of
from multiworld.training._shards.messages import gather
from multiworld.training._shards.state import ShardedState

_log = logging.getLogger("multiworld.training")


class _Outcome(NamedTuple):
    """How a member's last `build` has ended. The order of the fields is the wire format."""

    epoch: int = -1
    error: str = ""  # It is empty if `build` has succeeded, or was only interrupted.
    model: dict[str, str] | None = None  # The parameters of the model that DDP was wrapping.
    suspects: Sequence[str] = ()  # The ids of the newcomers that were present.


class Builds:
    """All members call `run` together. `are_senior` says for each whether it holds a snapshot."""

    def __init__(self, state: ShardedState) -> None:
        self._world, self._state = state.world, state
        self._outcome = _Outcome()
        self._has_retried = False

    def run(self, are_senior: Sequence[bool]) -> bool:
        """Builds the state. Returns False if the members must regroup and try again.

        Raises:
            ValueError: This process has made the previous `build` fail.
        """
        if not self._is_nobody_to_blame(are_senior):
            self._has_retried = False
            return False
        world = self._world
        epoch, members = world.epoch, zip(world.members, are_senior, strict=True)
        suspects = [each for each, is_senior in members if are_senior[world.rank] and not is_senior]
        try:
            self._state.rebuild()
        except mw.RegroupError:
            raise
        except Exception as error:
            model, text = _model_in_ddp(error), f"{type(error).__name__}: {error}"
            broken = error if isinstance(error, mw.BrokenWorldError) else world.error
            if broken and isinstance(error, RuntimeError):
                is_mistake = broken.cause == "mismatch"
                self._outcome = _Outcome(epoch, text if is_mistake else "", model, suspects)
                raise
            if not (suspects or (model and world.size > 1 and not self._has_retried)):
                raise
            self._outcome = _Outcome(epoch, text, model, suspects)
            self._has_retried = True
            _log.warning("build is tried again, as another member may have caused %r", error)
            world.abort("build has failed")
            return False
        self._has_retried = False
        # DDP's constructor may succeed on rank 0 alone, since the others compare with its model.
        models = [e.module for e in self._state.modules() if isinstance(e, DistributedDataParallel)]
        if len(models) == 1 and not all(are_senior):
            self._outcome = _Outcome(epoch, model=_describe(models[0]))
        return True

    def _is_nobody_to_blame(self, are_senior: Sequence[bool]) -> bool:
        world, rank = self._world, self._world.rank
        outcomes = [_Outcome(*each) for each in gather(world, self._outcome)]
        self._outcome = _Outcome()
        if (cause := next((each for each in outcomes if each.error), None)) is None:
            return True
        models = {r: o.model for r, o in enumerate(outcomes) if o.model and o.epoch == cause.epoch}
        seniors = [are_senior[r] for r in models]
        expected = most_common([*models.values()], seniors) if models else {}
        if odd := [r for r, model in models.items() if model != expected and not are_senior[r]]:
            if rank in odd:
                raise ValueError(
                    f"this process's model does not match that of world {world.name!r}:"
                    f" {describe_difference(models[rank], expected)}"
                )
            return False
        errors = {member: o.error for o in outcomes if o.error for member in o.suspects}
        if error := errors.get(world.members[rank]):
            raise ValueError(
                f"this process cannot train in world {world.name!r}: once it had joined, build"
                f" failed on another member with {error}"
            )
        return errors.keys().isdisjoint(world.members)


def _describe(model: nn.Module) -> dict[str, str]:
    return {
        name: spec_of(each)
        for name, each in model.named_parameters()
        if each.requires_grad and not nn.parameter.is_lazy(each)
    }


def _model_in_ddp(error: Exception) -> dict[str, str] | None:
    """Describes the model that DDP's constructor was given, if the error has come from there."""
    for frame, _ in traceback.walk_tb(error.__traceback__):
        wrapper, model = map(frame.f_locals.get, ("self", "module"))
        if isinstance(wrapper, DistributedDataParallel) and isinstance(model, nn.Module):
            return _describe(model)
    return None
