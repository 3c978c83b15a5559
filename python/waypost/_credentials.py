"""botocore's search for AWS credentials, which the engine runs as a program when it needs keys.

In a process of its own, the search needs no GIL, shares no lock with a fork, can be interrupted,
and still works while the interpreter exits. As a program, this file imports nothing of Waypost.
"""

import bisect
import datetime
import importlib.util
import json
import os
import shlex
import sys

_LONGEST_SECONDS = 12 * 3600


def _has_botocore() -> bool:
    try:
        return importlib.util.find_spec("botocore") is not None
    except (ImportError, ValueError):  # an import hook forbids it, or a stand-in has its name
        return False


def command() -> str | None:
    """The shell command that runs this file with this process's botocore, if it has one."""
    if not sys.executable or getattr(sys, "frozen", False) or not _has_botocore():
        return None
    return "exec " + shlex.join([sys.executable, "-P", __file__, *map(os.path.abspath, sys.path)])


def _search() -> str:
    """What a ``credential_process`` prints, or nothing."""
    import botocore.credentials
    import botocore.session

    if region := os.environ.get("AWS_REGION"):  # which botocore does not read
        os.environ["AWS_DEFAULT_REGION"] = region
    credentials = botocore.session.Session().get_credentials()
    if credentials is None:
        return ""
    keys = credentials.get_frozen_credentials()
    found = {
        "Version": 1,
        "AccessKeyId": keys.access_key,
        "SecretAccessKey": keys.secret_key,
        "SessionToken": keys.token,
    }
    if isinstance(credentials, botocore.credentials.RefreshableCredentials):
        # The time itself is private.
        left = bisect.bisect(range(_LONGEST_SECONDS), False, key=credentials.refresh_needed)
        now = datetime.datetime.now(datetime.UTC)
        found["Expiration"] = (now + datetime.timedelta(seconds=left - 1)).isoformat()
    return json.dumps(found)


def _explain(error: Exception) -> str:
    """What a ``credential_process`` said may be a secret."""
    if getattr(error, "kwargs", {}).get("provider") == "custom-process":
        return "A credential_process failed. Run it by hand to see why."
    return f"botocore raised {type(error).__name__}: {' '.join(str(error).split())}"


if __name__ == "__main__":
    sys.path[:] = sys.argv[1:]
    try:
        sys.stdout.write(_search())
    except Exception as error:
        print(_explain(error))
        sys.exit(1)
