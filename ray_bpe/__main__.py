from ray_bpe.cli import main

main()
