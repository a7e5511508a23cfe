"""Loads the native library first. On the command line, a failure to is one line, as any other.

Python imports the whole package before the command's `main` could catch anything.
"""

import sys
from pathlib import Path


def _is_the_command() -> bool:
    if sys.argv[:1] == ["-m"]:  # as it is while Python looks for the module to run
        return sys.orig_argv[-len(sys.argv)] in ("torchqkern", "-mtorchqkern")
    return any(Path(program).name == "torchqkern" for program in sys.argv[:1])


try:
    from torchqkern._backends import cpu  # noqa: F401
except (ImportError, ValueError) as error:
    if _is_the_command() and not {"-v", "--verbose"} & set(sys.argv):
        sys.exit(f"torchqkern: error: {error}")
    raise
