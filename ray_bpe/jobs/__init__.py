"""The jobs. Each is a spec, a plan, work on a pool and a commit: see `lifecycle`."""
