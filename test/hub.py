"""For tests that download from the Hugging Face hub."""

from contextlib import contextmanager

import pytest
from huggingface_hub.errors import LocalEntryNotFoundError, OfflineModeIsEnabled


@contextmanager
def skip_if_unreachable():
    """A wrong name, a bad file, a full disk and any other OSError still fail the test."""
    try:
        yield
    except OSError as error:
        cause = error
        while cause and not isinstance(cause, LocalEntryNotFoundError | OfflineModeIsEnabled):
            cause = cause.__cause__
        if cause is None:
            raise
        pytest.skip(f"the hub cannot be reached: {error}")
