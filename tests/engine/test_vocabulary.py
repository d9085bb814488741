import pytest
from tokenizers import Tokenizer, decoders, models
from transformers import TokenizersBackend

from engine.errors import StartupError
from engine.vocabulary import Vocabulary

TEXTS = ["the", " the  end\r\n", "é日😁𠮷", "".join(map(chr, range(0x250)))]


@pytest.mark.parametrize("text", TEXTS, ids=range(len(TEXTS)))
def test_the_bytes_of_a_texts_tokens_are_the_text_and_nothing_more(any_tokenizer, text):
    vocabulary = Vocabulary.from_tokenizer(any_tokenizer)
    assert b"".join(vocabulary.token_bytes[token] for token in vocabulary.encode(text)) == text.encode()


def test_every_token_reads_as_the_tokenizer_decodes_it_in_mid_text(any_tokenizer):
    vocabulary = Vocabulary.from_tokenizer(any_tokenizer)
    assert len(vocabulary.token_bytes) == len(any_tokenizer)
    for token, data in enumerate(vocabulary.token_bytes):
        assert "e" + data.decode(errors="replace") == any_tokenizer.decode([*vocabulary.encode("e"), token])


def test_every_byte_has_a_token(any_tokenizer):
    assert {bytes([byte]) for byte in range(256)} <= set(Vocabulary.from_tokenizer(any_tokenizer).token_bytes)


def test_only_special_tokens_are_skipped(any_tokenizer):
    vocabulary = Vocabulary.from_tokenizer(any_tokenizer)
    assert vocabulary.text_bytes(any_tokenizer.eos_token_id, False) == any_tokenizer.eos_token.encode()
    skipped = [token for token in range(len(any_tokenizer)) if not vocabulary.text_bytes(token, True)]
    assert skipped == [0, 1, 2]


def test_a_tokenizer_whose_bytes_are_unknown_is_refused():
    tokenizer = Tokenizer(models.WordPiece({"[UNK]": 0, "a": 1, "##b": 2}))
    tokenizer.decoder = decoders.WordPiece()
    with pytest.raises(StartupError, match="neither byte-level nor SentencePiece"):
        Vocabulary.from_tokenizer(TokenizersBackend(tokenizer_object=tokenizer))
