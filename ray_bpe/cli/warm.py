"""This module defines `ray-bpe warm`."""

import click


@click.command()
def warm() -> None:
    """Compile every kernel ahead of time, for all CPUs of this architecture.

    Run it when you build an image. The kernels go to the folder $RAY_BPE_CACHE, by default
    ~/.cache/ray_bpe/kernels, which may be read-only afterwards.
    """
    from ray_bpe.jobs.warm import run_warm

    run_warm()
