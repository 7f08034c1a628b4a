import pytest
import tokenizers
from format_cases import FIXTURES
from hypothesis import given, settings
from hypothesis import strategies as st

from hydra_jax.data import DataConfig, Tokenizer, read_documents

AWKWARD = ["<|bos|>", "<|b", "os|>", " ", "  ", "\n", "\r\n", "'S", "'ll", "12345", "a", "b", "aaa", " the", "記憶"]


@pytest.fixture(scope="module")
def text():
    return "".join(read_documents(DataConfig(data="sample")))[:50_000]


@pytest.fixture(scope="module", params=["trained", "unfilled", "from the library"])
def pair(request, text, tmp_path_factory):
    """A tokenizer, and its file."""
    path = tmp_path_factory.mktemp("library") / "tokenizer.json"
    ours = Tokenizer.train([text if request.param == "trained" else "", "aaaaaaa abab  \n\n記憶 aabba " * 99], 1500)
    ours.save_for_library(path)
    if request.param == "from the library":
        Tokenizer.load(path).save_for_library(path)
    theirs = tokenizers.Tokenizer.from_file(str(path))
    return ours, theirs.compile() if hasattr(theirs, "compile") else theirs, path


@settings(derandomize=True, deadline=None, database=None, max_examples=60)
@given(st.lists(st.text() | st.sampled_from(AWKWARD), max_size=12).map("".join))
def test_the_library_gives_the_same_ids(pair, sample):
    ours, theirs, _ = pair
    assert theirs.encode(sample).ids == ours.encode(sample)
    assert theirs.decode(ours.encode(sample)) == sample


def test_real_text_and_the_spelling_of_bos(pair, text):
    ours, theirs, path = pair
    again = Tokenizer.load(path)
    for sample in (text, "<|bos|>", "a<|bos|> b"):
        assert theirs.encode(sample).ids == ours.encode(sample) == again.encode(sample)
    assert again.spells_like(ours)
    assert not again.spells_like(Tokenizer.load(FIXTURES / "run_format_2" / "run" / "tokenizer.json"))
