import pytest
import torch
from exporting_cases import HERE, Tagger, export_tagger


@pytest.fixture(scope="session")
def tagger(tmp_path_factory, scratch_cache):
    """A model and its export, which tests must copy before they change it."""
    torch.manual_seed(1)  # tests start from 0, and the models that they make must differ from this
    model = Tagger().eval()
    return model, export_tagger(model, tmp_path_factory.mktemp("tagger") / "out", archs=HERE)
