"""The order in which `make test-gpu` runs the tests: the most valuable findings first.

Each entry is a prefix of test ids, relative to tests/gpu.
"""

PROBE = "test_nccl_itself.py::test_two_ranks_can_share_a_gpu_under_torchs_backend"

STAGES = {
    "1": [
        "test_calls.py::test_against_a_reference[2-auto",
        "test_failures.py::test_a_kill_or_freeze_in_mid_collective",
        "test_failures.py::test_healthy_worlds_keep_launching",
        "test_timeouts.py::test_a_timeout_fires_while_another_thread_waits_in_cuda",
        "test_training.py::test_the_training_sample_survives_a_kill_and_a_join",
        "test_nccl_itself.py::test_an_abort_releases_a_thread_that_is_connecting",
        "test_connecting.py::test_a_failure_while_connecting[blocking",
    ],
    "2": [
        "test_serving.py::test_a_pipeline_loses_no_request_when_a_stage_dies",
        "test_failures.py::test_regrouping_after_a_death_and_for_a_newcomer",
        "test_streams.py::test_two_groups_launch_in_the_order_of_their_calls",
        "test_streams.py::test_a_device_synchronize_can_replace_wait",
        "test_streams.py::test_a_tensor_of_another_stream_may_be_dropped",
        "test_calls.py::test_scaled_reductions_in_a_world_of_one",
        "test_meshes.py::test_device_id_with_groups_a_mesh_and_fsdp",
        "test_asyncio.py",
        "test_graphs.py",
        "test_connecting.py::test_a_failure_while_connecting[nonblocking",
    ],
    "3": [
        "test_nccl_itself.py::test_the_cost_of_nonblocking_mode",
        "test_costs.py::test_the_benchmark_beside_torchs_backend",
        "test_costs.py::test_fifty_aborts_give_their_memory_back",
    ],
    # Then every other test, with those marked slow at the end.
    "rest": [
        "test_nccl_itself.py",
        "test_transfers.py",
        "test_timeouts.py",
        "test_features.py",
        "",
    ],
}

# If the probe fails, these run with MULTIWORLD_TRANSPORT=host. Other tests whose ranks would share
# a GPU are skipped.
OVER_THE_HOST = [
    "test_calls.py::test_against_a_reference[2-host",
    "test_training.py::test_the_training_sample_survives_a_kill_and_a_join",
    "test_serving.py::test_a_pipeline_loses_no_request_when_a_stage_dies",
    "test_meshes.py",
    "test_checkpoints.py",
    "test_asyncio.py::test_after_a_wait_the_data_is_valid_on_any_stream",
    "test_asyncio.py::test_a_channel_carries_cuda_tensors_both_ways",
]


def position(name):
    """The stage of a test, and the index of its entry there."""
    return next(
        (stage, index)
        for stage, entries in STAGES.items()
        for index, entry in enumerate(entries)
        if name.startswith(entry)
    )
