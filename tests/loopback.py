"""Settings that keep Ray and the storage clients on this machine. Apply them before importing Ray.

By default a starting Ray asks the clouds' metadata addresses where it runs, binds to the machine's
own address and reports usage, and botocore looks for credentials at a metadata address.
"""

import atexit
import os
import secrets
import shutil
import site
import tempfile
from pathlib import Path


def apply():
    home = Path(tempfile.mkdtemp(prefix="home-"))
    atexit.register(shutil.rmtree, home, ignore_errors=True)
    (home / "ray_bootstrap_config.yaml").write_text("{}")
    os.environ.setdefault("XDG_CACHE_HOME", str(Path.home() / ".cache"))
    os.environ.setdefault("PYTHONUSERBASE", site.getuserbase())
    os.environ.update(
        HOME=str(home),
        RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0",
        RAY_ENABLE_UV_RUN_RUNTIME_ENV="0",
        RAY_USAGE_STATS_ENABLED="0",
        RAY_USAGE_STATS_REPORT_URL="disabled://",
        RAY_worker_niceness="0",  # or other tests starve the workers of CPU
        RAY_AUTH_MODE="token",
        RAY_AUTH_TOKEN=secrets.token_hex(32),
        AWS_EC2_METADATA_DISABLED="true",
        AWS_ACCESS_KEY_ID="testing",
        AWS_SECRET_ACCESS_KEY="testing",
        AWS_ENDPOINT_URL="http://127.0.0.1:9",
        NO_GCE_CHECK="true",
        HF_HUB_DISABLE_TELEMETRY="1",
        NO_PROXY="127.0.0.1,localhost",
    )
    for name in ("RAY_ADDRESS", "RAY_API_SERVER_ADDRESS", "AWS_PROFILE", "AWS_SESSION_TOKEN"):
        os.environ.pop(name, None)
