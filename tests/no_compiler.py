"""Settings for a process that must find all its kernels compiled."""

import os

# Without this capability, root cannot write to a read-only folder either.
AS_A_USER = ["setpriv", "--bounding-set=-dac_override"] if os.getuid() == 0 else []


def without_numba(scratch, *more_paths):
    """Return variables under which importing Numba fails."""
    (folder := scratch / "no-numba").mkdir(exist_ok=True)
    (folder / "numba.py").write_text("raise ImportError('this process must not compile')")
    paths = filter(None, [folder, *more_paths, os.environ.get("PYTHONPATH")])
    return {"PYTHONPATH": os.pathsep.join(map(str, paths))}
