import pytest
from transformers import TokenizersBackend

from tests.support.models import tiny_tokenizer
from tests.support.sentencepiece import sentencepiece


@pytest.fixture(scope="session", params=["byte-level", "sentencepiece", "legacy sentencepiece"])
def any_tokenizer(request):
    if request.param == "byte-level":
        return TokenizersBackend(tokenizer_object=tiny_tokenizer(), eos_token="<|im_end|>")
    return sentencepiece(legacy=request.param.startswith("legacy"))
