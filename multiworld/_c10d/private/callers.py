"""Guards against calls from torch that would silently give a wrong result.

Such a call has the same arguments as a harmless one, so each guard inspects the call stack.
"""

import sys
import traceback
from collections.abc import Iterator
from types import FrameType

_OBJECT_RECEIVERS = ("broadcast_object_list", "scatter_object_list", "recv_object_list")
_SAVE_PLANNER = "torch.distributed.checkpoint.default_planner"


def _frames_of(module: str) -> Iterator[FrameType]:
    for frame, _ in traceback.walk_stack(sys._getframe(1)):
        if frame.f_globals.get("__name__") == module:
            yield frame


def refuse_invented_objects() -> None:
    """Raises if torch would unpickle the data that a fake world is about to make up."""
    for frame in _frames_of("torch.distributed.distributed_c10d"):
        if frame.f_code.co_name in _OBJECT_RECEIVERS:
            raise ValueError(
                f"a fake world cannot answer {frame.f_code.co_name}, since only a peer knows the"
                " objects: use multiworld.testing.run_ranks"
            )


def refuse_uncoordinated_save(world: str) -> None:
    """Raises if `dcp.save` assumes a single process, and so would lose the other ranks' shards.

    Call it directly from a mesh's `get_coordinate`, which the save planner uses.
    """
    caller = sys._getframe(1).f_back  # There is none if C++ calls it on a thread of autograd.
    if not caller or caller.f_globals.get("__name__") != _SAVE_PLANNER:
        return
    for frame in _frames_of("torch.distributed.checkpoint.state_dict_saver"):
        if frame.f_locals.get("no_dist"):
            raise ValueError(
                "with no default group, torch.distributed.checkpoint ignores process_group= and"
                f" every member of world {world!r} would write as rank 0: use"
                " multiworld.checkpoint.save or async_save"
            )


def refuse_partial_resharding(world: str) -> None:
    """Raises if FSDP2 is about to create subgroups of the default group from a mesh's ranks.

    Call it directly from a mesh's `mesh` property, where FSDP2 reads those ranks.
    """
    caller = sys._getframe(1).f_back
    if caller and caller.f_code.co_name == "_get_post_forward_mesh_info":
        raise ValueError(
            "for an integer reshard_after_forward, FSDP2 makes its groups from the default group,"
            f" whose processes need not be those of world {world!r}: use True or False"
        )
