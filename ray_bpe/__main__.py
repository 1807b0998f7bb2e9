"""`python -m ray_bpe` stands for the command `ray-bpe`."""

from ray_bpe.cli import main

main()
