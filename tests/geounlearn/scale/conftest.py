import pytest


@pytest.fixture(scope="package", autouse=True)
def offline():
    """Importing bitsandbytes asks the hub for a kernel."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
        yield
