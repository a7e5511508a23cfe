import metal_backend
import pytest


@pytest.fixture
def compiler():
    """Makes torch.mps.compile_shader work."""
    with metal_backend.compiler():
        yield
