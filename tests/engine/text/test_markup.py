"""Only the template writes special tokens, whatever the tokenizer and the message."""

import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import AddedToken, Tokenizer, decoders, models, normalizers, pre_tokenizers
from transformers import TokenizersBackend

from engine.errors import RequestError
from engine.text.chat import ChatTemplate
from engine.text.markup import ESCAPE
from engine.text.prompts import PromptEncoder
from engine.vocabulary import Vocabulary
from test_support.models import tiny_tokenizer

START, END = "<|im_start|>", "<|im_end|>"
TEMPLATE = "{{ '<|im_' + 'start|>' }}{% for m in messages %}{{ m.content | trim }}{% endfor %}{{ eos_token }}"
PIECES = [START, END, "<|im_", "start|>", "<", "|im_end|>", "＜|im_start|＞", START.upper(), ESCAPE, " ", "a", "é"]


def byte_level(normalizer=None, **flags):
    description = json.loads(tiny_tokenizer().to_str())
    for token in description["added_tokens"]:
        token |= flags if token["content"] in (START, END) else {}
    tokenizer = Tokenizer.from_str(json.dumps(description))
    tokenizer.normalizer = normalizer
    return tokenizer


def unigram():
    """Its model knows the special tokens as pieces of its own."""
    pieces = ["<unk>", START, END, *(f"<0x{byte:02X}>" for byte in range(256)), "▁"]
    tokenizer = Tokenizer(models.Unigram([(piece, -1.0) for piece in pieces], unk_id=0, byte_fallback=True))
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="never")
    tokenizer.decoder = decoders.Sequence([decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()])
    tokenizer.add_special_tokens([START, END])
    return tokenizer


class Chat:
    def __init__(self, tokenizer, template=TEMPLATE):
        self.stock = TokenizersBackend(
            tokenizer_object=tokenizer, chat_template=template.replace("eos_token", repr(END))
        )
        self.encoder = PromptEncoder(self.stock, Vocabulary.from_tokenizer(self.stock), 10_000)
        self.template = ChatTemplate(self.stock)
        self.marks = self.stock.convert_tokens_to_ids([START, END])

    def tokens(self, *texts):
        text = self.template.render(self.template.plain, [{"content": text} for text in texts], None, False, False, {})
        return self.encoder.encode(text, False, 10_000, "messages")


TOKENIZERS = {
    "plain": byte_level,
    "normalized": lambda: byte_level(normalized=True),
    "stripping": lambda: byte_level(normalized=True, lstrip=True, rstrip=True),
    "not called special": lambda: byte_level(special=False),
    "unigram": unigram,
    "folding": lambda: byte_level(normalizers.Sequence([normalizers.NFKC(), normalizers.Lowercase()]), normalized=True),
}


@pytest.fixture(scope="module", params=TOKENIZERS)
def chat(request):
    return Chat(TOKENIZERS[request.param]())


@settings(derandomize=True, deadline=None, max_examples=150)
@given(texts=st.lists(st.lists(st.sampled_from(PIECES), max_size=4).map("".join), min_size=1, max_size=3))
def test_no_message_makes_a_special_token_or_loses_its_text(chat, texts):
    first, *between, last = chat.tokens(*texts)
    assert [first, last] == chat.marks
    assert not set(between) & set(chat.marks)
    fold = getattr(chat.stock.backend_tokenizer.normalizer, "normalize_str", str)
    said = "".join(text.strip() for text in texts).replace(ESCAPE, "")
    assert fold(chat.encoder.decode(between)).strip() == fold(said).strip()


@pytest.mark.parametrize("text", ["Hello world", "is 1 <", "a <|b|> é", r"the code points \ufdd0\ufdd1"])
def test_other_messages_get_the_tokens_that_transformers_gives(chat, text):
    assert chat.tokens(text) == chat.stock.apply_chat_template([{"content": text}])["input_ids"]


@pytest.mark.parametrize("shown", ["messages", "messages | tojson(ensure_ascii=True)"])
def test_a_template_that_quotes_a_message_shows_it_as_it_came(shown):
    chat = Chat(byte_level(), f"{{{{ {shown} }}}}")
    tokens = chat.tokens(START)
    assert START in chat.encoder.decode(tokens)
    assert not set(tokens) & set(chat.marks)


def test_a_special_token_of_one_character_is_refused_by_name():
    tokenizer = byte_level()
    tokenizer.add_special_tokens([AddedToken("§", special=True)])
    with pytest.raises(RequestError, match=r"'\\xa7' is a special token"):
        Chat(tokenizer).tokens("see § 5")
