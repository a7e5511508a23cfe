"""A GGUF file's chat template: transformers' results, with BOS, and within limits."""

import multiprocessing
import pickle
from concurrent.futures import ThreadPoolExecutor

import jinja2
import pytest
from gguf_files import TEMPLATE, metadata_of, small_model, write
from transformers import AutoTokenizer, PreTrainedTokenizerFast

from torchqkern.hf import _chat, load_gguf_tokenizer

CHAT = [{"role": "user", "content": "hi"}]


@pytest.fixture
def load(tmp_path):
    metadata = metadata_of(small_model())

    def load(template=TEMPLATE, **keys):
        changes = {f"tokenizer.{key}": value for key, value in keys.items()}
        changes["tokenizer.chat_template"] = template
        return load_gguf_tokenizer(write(tmp_path / "v.gguf", metadata | changes, {}))

    return load


@pytest.mark.parametrize(
    ("template", "add_bos", "expected"),
    [
        ("  {% if messages %}\na{% endif %}", True, "<s>a"),
        ("{{ bos_token }}a", True, "<s>a"),
        ("\n<s>a", True, "\n<s>a"),
        ("a", False, "a"),
    ],
)
def test_a_chat_has_bos_once_if_a_text_has(template, add_bos, expected, load, tmp_path):
    tokenizer = load(template, **{"ggml.add_bos_token": add_bos})
    tokenizer.save_pretrained(tmp_path)
    assert tokenizer.chat_template == template
    for each in (pickle.loads(pickle.dumps(tokenizer)), AutoTokenizer.from_pretrained(tmp_path)):
        assert each.decode(each.apply_chat_template(CHAT).input_ids) == expected


def weather(city: str):
    """Tells the weather.

    Args:
        city: Where.
    """


@pytest.mark.parametrize(
    "options",
    [
        {"tokenize": False, "add_generation_prompt": True, "extra": [1.5, None]},
        {"tools": [weather], "documents": [{"title": "é"}]},
        {"return_assistant_tokens_mask": True, "padding": True},
        {"continue_final_message": True},
        {"sanitize_control_tokens": True},
    ],
)
def test_the_options_are_transformers(options, load):
    template = (
        "{{ tools | tojson }}{{ documents }}{{ extra }}{{ add_generation_prompt }}"
        "{% for m in messages %}{% generation %}{{ m.content }}{% endgeneration %}.{% endfor %}"
    )
    tokenizer = load(template, **{"ggml.padding_token_id": 1})
    chats = [CHAT, [*CHAT, {"role": "assistant", "content": "a<|im_end|>", "image": object()}]]
    stock = "<s>" * options.get("tokenize", True) + template
    expected = PreTrainedTokenizerFast.apply_chat_template(
        tokenizer, chats, chat_template=stock, **options
    )
    assert tokenizer.apply_chat_template(chats, **options) == expected


def test_a_chat_with_tools_takes_the_template_for_them(load):
    tokenizer = load("plain", **{"chat_template.tool_use": "{{ tools[0].function.name }}"})
    assert tokenizer.apply_chat_template(CHAT, tokenize=False) == "plain"
    assert tokenizer.apply_chat_template(CHAT, [weather], tokenize=False) == "weather"


LOOP = "{% for _ in range(99999) %}"
DOUBLING = "{% set n = namespace(s='a') %}" + LOOP + "{% set n.s = n.s ~ n.s %}{% endfor %}"


@pytest.mark.parametrize(
    ("template", "cause"),
    [
        (LOOP * 2 + "{% endfor %}" * 2, "ran for more than"),
        ("{{ 9 ** (9 ** 9) > 0 }}", "ran for more than"),  # one call, made as it compiles
        ("{{ 'a b ' * 30000000 }}", "MiB of memory|it wrote"),
        ("{{ 'a b ' * 300000 }}", "it wrote 1,200,000 characters"),
        ("{{ 'a' | center(10 ** 10) | length }}", "MiB of memory"),
        (DOUBLING, "MiB of memory"),
        ("{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}", "recursion"),
        ("{{ raise_exception('a\x1b[2J\nb' * 9999) }}", r"failed: a\\x1b\[2J ba"),
        ("a" * (2**20 + 1), "it has 1,048,577 characters"),
    ],
    ids=lambda text: text[:24],
)
def test_a_template_that_takes_too_much_is_one_plain_line(template, cause, load, monkeypatch):
    monkeypatch.setattr(_chat, "_SECONDS", (0.1 if "ran for" in cause else 60, 0))
    tokenizer = load(template)
    with pytest.raises(jinja2.TemplateError, match=cause) as caught:
        tokenizer.apply_chat_template(CHAT)
    assert str(caught.value).isprintable() and len(str(caught.value)) < 1000
    assert tokenizer.apply_chat_template(CHAT, chat_template="next", tokenize=False) == "next"


def test_the_limits_grow_with_the_chat(load):
    chat = [{"role": "user", "content": "é" * 3_000_000}]
    assert load().apply_chat_template(chat, tokenize=False).count("é") == 3_000_000


def test_each_chat_of_a_batch_has_its_own_limits(load):
    prompt = "Be brief. " * 300
    texts = load(prompt).apply_chat_template([CHAT] * 200, tokenize=False)
    assert texts == [prompt] * 200


def test_threads_and_a_forked_child_get_their_own_answers(load):
    tokenizer = load("{{ n }}")

    def count(start):
        numbers = range(start, start + 100)
        texts = [tokenizer.apply_chat_template(CHAT, tokenize=False, n=n) for n in numbers]
        assert texts == list(map(str, numbers))

    count(0)
    child = multiprocessing.get_context("fork").Process(target=count, args=[900])
    child.start()
    with ThreadPoolExecutor(3) as pool:
        list(pool.map(count, [100, 200, 300]))
    child.join()
    assert child.exitcode == 0


def test_an_interrupted_chat_does_not_answer_the_next(load, monkeypatch):
    tokenizer, dump = load("{{ n }}"), pickle.dump

    def interrupted(request, file):
        dump(request, file)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(pickle, "dump", interrupted)
        tokenizer.apply_chat_template(CHAT, tokenize=False, n=1)
    assert tokenizer.apply_chat_template(CHAT, tokenize=False, n=2) == "2"
