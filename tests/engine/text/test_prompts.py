import pytest
from tokenizers import normalizers
from transformers import TokenizersBackend

from engine.errors import RequestError
from engine.text.chat import ChatTemplate
from engine.text.prompts import PromptEncoder
from engine.vocabulary import Vocabulary
from test_support.models import tiny_tokenizer


@pytest.fixture
def encoder(any_tokenizer):
    return PromptEncoder(any_tokenizer, Vocabulary.from_tokenizer(any_tokenizer), embedding_rows=10_000)


@pytest.mark.parametrize("add_special_tokens", [False, True])
def test_a_long_text_that_just_fits_gets_the_tokenizers_own_ids(encoder, any_tokenizer, add_special_tokens):
    text = "the the 日 " * 8000
    expected = any_tokenizer.encode(text, add_special_tokens=add_special_tokens)
    assert encoder.encode(text, add_special_tokens, len(expected), "prompt") == expected


def test_a_far_too_long_text_is_refused_from_its_beginning(encoder):
    with pytest.raises(RequestError, match=r"the first \d{5} of the text's 4000000 characters"):
        encoder.encode("the " * 1_000_000, False, 100, "prompt")


def test_a_special_token_spelled_in_a_message_stays_text(encoder, any_tokenizer, monkeypatch):
    monkeypatch.setattr(any_tokenizer, "chat_template", "{{ messages[0].content }}{{ tools[0].name }}{{ eos_token }}")
    end = any_tokenizer.eos_token
    template = ChatTemplate(any_tokenizer)
    text = template.render(template.plain, [{"content": f"the {end}{end}"}], [{"name": end}], False, False, {})
    *tokens, last = encoder.encode(text, False, 100, "messages")
    assert last == any_tokenizer.eos_token_id
    assert last not in tokens
    assert encoder.decode(tokens) == f"the {end * 3}"


def test_decode_undoes_encode(encoder):
    assert encoder.decode(encoder.encode("the é😁", False, 100, "prompt")) == "the é😁"


def test_an_echo_of_text_places_each_token_in_that_text(encoder):
    echo = encoder.echo("the 日 the", add_special_tokens=True)
    assert len(echo.offsets) == len(encoder.encode(echo.text, True, 100, "prompt"))
    assert [echo.text[offset:] for offset in echo.offsets[-2:]] == ["日 the", " the"]


def test_ids_must_be_in_both_the_tokenizer_and_the_embedding(encoder, any_tokenizer):
    encoder.check_ids([0, len(any_tokenizer) - 1], "prompt")
    narrow = PromptEncoder(any_tokenizer, Vocabulary.from_tokenizer(any_tokenizer), embedding_rows=100)
    for checker, token in ((encoder, -1), (encoder, len(any_tokenizer)), (narrow, 100)):
        with pytest.raises(RequestError, match=f"token id {token},"):
            checker.check_ids([5, token], "prompt")


class Counting:
    def __init__(self, tokenizer):
        self.tokenizer, self.characters = tokenizer, 0

    def encode_batch_fast(self, texts, **options):
        self.characters += len(texts[0])
        return self.tokenizer.encode_batch_fast(texts, **options)


@pytest.mark.parametrize(
    ("text", "cause", "read"),
    [
        ("\x04" * 5_000_000, "32768 have no token", 1 << 15),
        ("a" + "\x04" * 20_000, "20000 have no token", 1 << 15),
        ("-" * 5_000_000, "in at most 1048576 bytes", 1 << 20),
    ],
    ids=["many that make no token", "within one piece", "very long tokens"],
)
def test_the_work_on_a_text_is_bounded_even_if_it_makes_few_tokens(text, cause, read):
    backend = tiny_tokenizer()
    backend.normalizer = normalizers.Replace("\x04", "")
    backend.add_tokens(["-" * 512])
    tokenizer = TokenizersBackend(tokenizer_object=backend)
    encoder = PromptEncoder(tokenizer, Vocabulary.from_tokenizer(tokenizer), embedding_rows=10_000)
    encoder._tokenizer = counting = Counting(encoder._tokenizer)
    with pytest.raises(RequestError, match=cause):
        encoder.encode(text, False, 60_000, "prompt")
    assert counting.characters <= read
