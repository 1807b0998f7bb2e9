"""The settings that say where a job runs and writes. None changes what a result holds."""

from typing import Annotated, Any

from msgspec import Meta

from ray_bpe.settings.fields import SIZE, Group, Name, Positive, setting


class OutputOptions(Group):
    """Where the result goes."""

    output: Name | None = setting(None, "The folder to write.", "URL", "--output -o", is_url=True)
    overwrite: bool = setting(False, "Replace a different result in the output.")
    output_storage_options: dict[str, Any] = setting(
        {}, "the output and checkpoint", flag="--output-storage-option"
    )


class CheckpointOptions(Group):
    """Where unfinished work and the status are kept."""

    checkpoint: Name | None = setting(None, "[default: OUTPUT.checkpoint]", "URL", is_url=True)
    no_checkpoint: bool = setting(False, "For throwaway runs.")


class SavingOptions(Group):
    checkpoint_interval: Annotated[float, Meta(ge=0)] = setting(
        120.0, "Between a worker's saves.", "SECONDS"
    )


class RunOptions(Group):
    """The engine and its workers."""

    address: Name | None = setting(None, "Run on Ray.  [default: threads]", "local|auto|HOST:PORT")
    workers: Annotated[int, Meta(ge=1, le=100_000)] | None = setting(
        None, "[default: the CPUs, and no more than there are splits]", "N"
    )
    max_workers: Positive = setting(1000, "The most that an autoscaler is asked for.", "N")
    merge_workers: Positive | None = setting(None, "[default: by the size of the counts]", "N")
    worker_memory: Positive | None = setting(
        None, "The most data that one worker holds.  [default: from the machine]", SIZE
    )
    worker_timeout: Annotated[float, Meta(gt=0)] = setting(
        600.0, "How long to wait for a first worker.", "SECONDS"
    )
    stall_timeout: Annotated[float, Meta(gt=0)] = setting(
        300.0, "Replace a worker that makes no progress for so long.", "SECONDS"
    )
    scratch: Name | None = setting(
        None, "A local folder for what passes a worker's memory.  [default: the system's]", "DIR"
    )
    dry_run: bool = setting(False, "Check all that can be, and estimate the costs. Write nothing.")
    trace: Name | None = setting(None, "A file for the costs of each call.", "URL", is_url=True)
    status: Name | None = setting(
        None, "A folder for the status.  [default: the checkpoint or output]", "URL", is_url=True
    )
