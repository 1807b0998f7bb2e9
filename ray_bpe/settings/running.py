"""The settings that say where a job runs and writes. None changes a result."""

from dataclasses import field
from typing import Annotated, Any

from msgspec import Meta

from ray_bpe.settings.fields import SIZE, About, Group, Name, Positive, keep_one


class OutputOptions(Group):
    """Where the result goes."""

    output: Annotated[
        Name | None, About("The folder to write.", "URL", "--output -o", is_url=True)
    ] = None
    overwrite: Annotated[bool, About("Replace a different result in the output.")] = False
    output_storage_options: Annotated[
        dict[str, Any], About("the output and checkpoint", flag="--output-storage-option")
    ] = field(default_factory=dict)


class CheckpointOptions(Group):
    """Where unfinished work and the status are kept."""

    checkpoint: Annotated[
        Name | None,
        About("[default: OUTPUT.checkpoint]", "URL", overrides=("no_checkpoint",), is_url=True),
    ] = None
    no_checkpoint: Annotated[bool, About("For throwaway runs.", overrides=("checkpoint",))] = False

    def check(self) -> None:
        keep_one(self, "checkpoint", "no_checkpoint")


class SavingOptions(Group):
    checkpoint_interval: Annotated[
        float, Meta(ge=0), About("Between a worker's saves.", "SECONDS")
    ] = 120.0


class RunOptions(Group):
    """The engine and its workers."""

    address: Annotated[
        Name | None, About("Run on Ray.  [default: threads]", "local|auto|HOST:PORT")
    ] = None
    workers: Annotated[
        Annotated[int, Meta(ge=1, le=100_000)] | None,
        About("[default: the CPUs, and no more than there are splits]", "N"),
    ] = None
    worker_memory: Annotated[
        Positive | None,
        About("The most data that one worker holds.  [default: from the machine]", SIZE),
    ] = None
    worker_timeout: Annotated[
        float, Meta(gt=0), About("How long to wait for a first worker.", "SECONDS")
    ] = 600.0
    stall_timeout: Annotated[
        float, Meta(gt=0), About("Replace a worker that makes no progress for so long.", "SECONDS")
    ] = 300.0
    scratch: Annotated[
        Name | None,
        About("A local folder for what passes a worker's memory.  [default: the system's]", "DIR"),
    ] = None
    status: Annotated[
        Name | None,
        About("A folder for the status.  [default: the checkpoint or output]", "URL", is_url=True),
    ] = None
