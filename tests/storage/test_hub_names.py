import pytest

import ray_bpe
from ray_bpe.errors import MissingFileError
from ray_bpe.settings.config import make_spec
from ray_bpe.settings.specs import TrainSpec

import stores
from helpers import invoke, unavailable

pytest.importorskip("huggingface_hub")


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """It has no model."""
    monkeypatch.chdir(tmp_path)
    with stores.Hub() as server:
        yield server.options


def test_an_error_says_that_the_hub_was_asked(hub):
    with pytest.raises(MissingFileError, match=r"no path modles/mine, so .* a Hugging Face name"):
        ray_bpe.load("modles/mine", storage_options=hub)
    with pytest.raises(MissingFileError, match="a Hugging Face name"):
        make_spec(TrainSpec, from_tokenizer="modles/mine", input_storage_options=hub)


@pytest.mark.parametrize("name", ["models/mien", "./a/b", "a/b/c", "gpt2", "a/tokenizer.json"])
def test_what_looks_like_a_path_is_not_looked_up(hub, name, tmp_path):
    (tmp_path / "models").mkdir()
    with pytest.raises(MissingFileError, match=r"^there is no tokenizer at /"):
        ray_bpe.load(name, storage_options=hub)


def test_gpt2_opens_by_its_name():
    try:
        assert ray_bpe.load("openai-community/gpt2").encode("Hello world") == [15496, 995]
    except ray_bpe.RayBpeError as error:
        unavailable(str(error))
    assert invoke("encode", "openai-community/gpt2", input="Hello world") == "15496 995\n"
