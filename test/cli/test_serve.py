"""`torchqkern serve`, on loopback, as its clients see it."""

import gc
import http.client
import json
import queue
import socket
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager

import openai
import pytest
import torch
import uvicorn

from torchqkern import cli
from torchqkern.cli import _server
from torchqkern.cli._server import stops
from torchqkern.hf._batching.steps import Steps

CHAT = [{"role": "user", "content": "hello"}]
NAME = "small.gguf"


def wait_for(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.005)


class Running:
    """The command, in a thread."""

    def __init__(self, *words):
        self.server = self.status = None
        running, announce = self, _server._announce

        class Server(uvicorn.Server):
            def run(self, sockets):
                running.address, running.server = sockets[0].getsockname(), self
                super().run(sockets)

        def main():
            self.status = cli.main(["serve", "--port", "0", "--device", "cpu", *map(str, words)])

        self.thread = threading.Thread(target=main, daemon=True)
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(uvicorn, "Server", Server)
            patch.setattr(_server, "_announce", lambda e, s: (announce(e, s), self.keep(e)))
            self.thread.start()
            wait_for(lambda: self.server or not self.thread.is_alive())
        self.client = openai.OpenAI(
            base_url="http://{}:{}/v1".format(*self.address),
            api_key="none",
            max_retries=0,
            http_client=openai.DefaultHttpxClient(trust_env=False),
        )

    def keep(self, engine):
        self.engine = engine

    def close(self):
        self.client.close()
        self.server.should_exit = True
        self.thread.join()

    @contextmanager
    def sent(self, path, body):
        with closing(http.client.HTTPConnection(*self.address, timeout=120)) as connection:
            text = body if isinstance(body, str) else json.dumps(body)
            connection.request("POST", path, text, {"Content-Type": "application/json"})
            yield connection

    def post(self, path, body):
        with self.sent(path, body) as connection:
            answer = connection.getresponse()
            return answer.status, answer.read().decode()

    def complete(self, prompt="hello", **options):
        """The text, as `generate` prints it."""
        body = {"prompt": prompt, "max_tokens": 12, "temperature": 0, "ignore_eos": True} | options
        status, text = self.post("/v1/completions", body)
        assert status == 200, text
        return json.loads(text)["choices"][0]["text"]

    def held_blocks(self):
        tables = self.engine.cache.cache_allocators["full_attention"].block_table
        return sum(map(len, list(tables.values())))


@pytest.fixture(scope="module")
def served(files):
    """Its cache holds 256 tokens, half of the model's context."""
    words = "-m", files.gguf, "--dtype", "f32", "--kv-memory", "160K", "-t", 1
    with closing(Running(*words)) as running:
        yield running
    assert running.status == 0


@torch.no_grad()
def greedy(served, ids, count=12):
    """From whole passes with no cache."""
    ids, model = list(ids), served.engine.manager.model
    for _ in range(count):
        logits = model(torch.tensor([ids]), use_cache=False).logits[0, -1]
        ids.append(int(logits.index_fill(0, torch.tensor(served.engine._ends), -1e9).argmax()))
    return ids[-count:]


def letters(files):
    """A bias that leaves the answer no bytes that are not text."""
    return dict.fromkeys(map(str, files.tokenizer.convert_tokens_to_ids(list("abcdefghij"))), 100)


def test_the_openai_client_streams_a_chat(served, files):
    assert served.address[0] == "127.0.0.1"
    options = {"model": NAME, "messages": CHAT, "max_tokens": 12, "temperature": 0}
    options |= {"extra_body": {"ignore_eos": True}}
    ids = files.tokenizer.apply_chat_template(CHAT, add_generation_prompt=True, return_dict=False)
    whole = served.client.chat.completions.create(**options).choices[0].message.content
    assert whole == files.tokenizer.decode(greedy(served, ids), skip_special_tokens=True)
    usage = {"include_usage": True}
    *chunks, last = served.client.chat.completions.create(
        **options, stream=True, stream_options=usage
    )
    text = "".join(chunk.choices[0].delta.content or "" for chunk in chunks)
    assert text.rstrip("\ufffd") == whole.rstrip("\ufffd") != ""
    assert chunks[-1].choices[0].finish_reason == "length"
    assert (last.usage.prompt_tokens, last.usage.completion_tokens) == (len(ids), 12)
    del options["messages"], options["max_tokens"]
    answer = served.client.responses.create(input="hello", max_output_tokens=12, **options)
    assert answer.output_text == whole


def test_requests_that_overfill_the_cache_wait_and_get_their_own_answers(served, monkeypatch):
    requests = [
        {"prompt": f"{n} " * (5 + 3 * n), "max_tokens": 30, "temperature": n % 2, "seed": n}
        for n in range(8)
    ]
    alone = [served.complete(**request) for request in requests]
    sizes, call = [], Steps.__call__
    monkeypatch.setattr(Steps, "__call__", lambda s, i, p: (sizes.append(len(p)), call(s, i, p))[1])
    with ThreadPoolExecutor(8) as pool:
        with served.engine.manager.pause():
            together = pool.map(lambda request: served.complete(**request), requests)
            wait_for(lambda: len(served.engine._samplers) == 8)
        assert list(together) == alone and len(set(alone)) == 8
    assert max(sizes) > 1 and sizes[0] < 8


def test_each_request_has_its_own_sampling(served, files):
    likeliest, bias = served.complete(), letters(files)
    drawn = [served.complete(temperature=2, seed=seed, top_k=0) for seed in (1, 1, 2)]
    assert likeliest != drawn[0] == drawn[1] != drawn[2]
    for narrow in ({"top_k": 1}, {"top_p": 0}, {"min_p": 1}):
        assert served.complete(temperature=2, **narrow) == likeliest
    plain = served.complete(logit_bias=bias)
    assert set(plain) <= set("abcdefghij") and len(plain) == 12
    for penalty in ({"frequency_penalty": 2}, {"presence_penalty": 2}, {"repeat_penalty": 9}):
        assert len(set(served.complete(logit_bias=bias, **penalty))) > len(set(plain))


@pytest.mark.filterwarnings("ignore:deprecated")  # the client calls this endpoint so
def test_an_answer_ends_at_an_end_token_or_where_the_cache_is_full(served):
    create = served.client.completions.create
    ended = create(model=NAME, prompt="a", logit_bias={"1": 100})
    assert (ended.choices[0].finish_reason, ended.usage.completion_tokens) == ("stop", 1)
    full = create(model=NAME, prompt="a" * 245, max_tokens=999, extra_body={"ignore_eos": True})
    assert (full.choices[0].finish_reason, full.usage.total_tokens) == ("length", 256)


def test_an_answer_ends_before_a_stop_string(served, files):
    options = {"model": NAME, "messages": CHAT, "max_tokens": 40, "seed": 3, "temperature": 9}
    options |= {"logit_bias": letters(files)}
    create = served.client.chat.completions.create
    whole = create(**options).choices[0].message.content
    stop = [whole[9:13], whole[2:4] + "never"]
    expected, cut = whole[: whole.index(stop[0])], create(**options, stop=stop)
    assert (cut.choices[0].message.content, cut.choices[0].finish_reason) == (expected, "stop")
    chunks = create(**options, stop=stop, stream=True)
    assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == expected
    assert cut.usage.completion_tokens == len(expected) + 4


@pytest.mark.parametrize(
    ("pieces", "sent"),
    [
        (["xa", "a", "by", "z", None], ["x", "a", None]),
        (["xa", "c", "a", None], ["x", "ac", "a", None]),
    ],
)
def test_a_stream_holds_back_only_what_may_begin_a_stop_string(pieces, sent):
    trimmer = stops.Trimmer(out := queue.Queue(), ["ab"])
    for piece in pieces:
        trimmer.put_nowait(piece)
    assert list(out.queue) == sent


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        ("{", "json_invalid"),
        ("[]", "dict_type"),
        ({"messages": None}, "needs the field 'messages'"),
        ({"messages": []}, "at least one message"),
        ({"messages": "hello"}, "messages must be a list"),
        ({"messages": [{"content": "a"}]}, "with a role"),
        ({"messages": [{"role": "user", "content": 7}]}, "must be text"),
        ({"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}, "only text"),
        ({"messages": [{"role": "user", "content": [{"type": "text"}]}]}, "malformed"),
        ({"messages": [{"role": "user", "content": "\ud800"}]}, "surrogates"),
        ({"messages": [{"role": "user", "content": "a" * 600}]}, "the context allows 512"),
        ({"messages": [{"role": "user", "content": "a" * 300}]}, "the KV cache allows 256"),
        ({"messages": [{"role": "user", "content": "a" * 99_999}]}, "characters"),
        ({"tools": [7]}, "malformed"),
        ({"model": "other.gguf"}, "only the model 'small.gguf'"),
        ({"temperature": "hot"}, "temperature must be a number"),
        ({"top_p": float("nan")}, "top_p must be a number from 0 to 1"),
        ({"max_tokens": 0}, "max_tokens must be a whole number from 1"),
        ({"logit_bias": {"264": 1}}, "from 0 to 263"),
        ({"stop": [""]}, "stop must be"),
        ({"n": 2}, "n can only be 1"),
        ({"response_format": {"type": "json_object"}}, "response_format can only be"),
        ({"generation_config": "{}"}, "does not take the field"),
        ({"chat_template_kwargs": {"chat_template": "a"}}, "cannot set chat_template"),
    ],
)
def test_a_bad_request_gets_a_4xx_that_names_its_fault(served, body, cause):
    for stream in (False, True):
        whole = body if isinstance(body, str) else {"messages": CHAT, "stream": stream} | body
        status, text = served.post("/v1/chat/completions", whole)
        assert status in (400, 422) and cause in text, text


@pytest.mark.parametrize("header", [("Content-Length", 1 << 40), ("Transfer-Encoding", "chunked")])
def test_a_huge_body_is_refused_before_its_end(served, header):
    with closing(http.client.HTTPConnection(*served.address, timeout=120)) as connection:
        connection.putrequest("POST", "/v1/completions")
        connection.putheader(*header)
        connection.endheaders(b"100000\r\n" + b" " * 0x100000 if "chunked" in header else None)
        assert connection.getresponse().status == 413


def test_it_serves_its_one_model_and_no_other(served, files):
    assert [model.id for model in served.client.models.list()] == [NAME]
    for path in ("/load_model", "/reset", "/v1/systemone", "/v1/audio/transcriptions"):
        assert served.post(path, {"model": str(files.folder)})[0] == 404
    for path, text in [("/v1/completions", "prompt"), ("/v1/responses", "input")]:
        assert served.post(path, {"model": str(files.folder), text: "a"})[0] == 400
        assert served.post(path, {text: 7})[0] in (400, 422)


@pytest.mark.parametrize("stream", [True, False])
def test_a_dropped_connection_frees_its_blocks(served, stream, monkeypatch):
    steps, call, engine = [], Steps.__call__, served.engine

    def waiting(*given):
        steps.append(served.held_blocks())
        if len(steps) == 3:  # until the server has seen the client leave
            wait_for(lambda: not engine._samplers)
        return call(*given)

    monkeypatch.setattr(Steps, "__call__", waiting)
    with served.sent("/v1/completions", {"prompt": "b" * 40, "stream": stream, "ignore_eos": True}):
        wait_for(lambda: len(steps) == 3)
    wait_for(lambda: not served.held_blocks())
    assert steps == [2, 2, 2]


def test_memory_is_flat_over_1000_requests(served):
    def send(first):
        with closing(http.client.HTTPConnection(*served.address, timeout=120)) as connection:
            for n in range(first, first + 125):
                body = {"prompt": f"{n:040}"[::-1], "max_tokens": 1, "stream": n % 2 == 0}
                connection.request("POST", "/v1/completions", json.dumps(body), headers)
                answer = connection.getresponse()
                assert answer.status == 200 and b"error" not in answer.read()

    headers, blocks = {"Content-Type": "application/json"}, []
    for firsts in ([0], range(125, 1125, 125)):
        with ThreadPoolExecutor(8) as pool:
            list(pool.map(send, firsts))
        wait_for(lambda: not served.server.server_state.connections)
        gc.collect()
        blocks.append(sys.getallocatedblocks())
    assert blocks[1] - blocks[0] < 1000  # less than one object for each
    assert not served.held_blocks() and not served.engine.manager.output_router.result_handlers


def test_logits_that_are_not_finite_fail_their_request_alone(served, monkeypatch):
    call = Steps.__call__
    with monkeypatch.context() as patch:
        patch.setattr(Steps, "__call__", lambda *given: call(*given) * torch.nan)
        status, text = served.post("/v1/completions", {"prompt": "a"})
    assert status == 503 and "not finite" in text and served.complete()


def test_a_failing_model_ends_the_server_with_its_reason(files, monkeypatch, capsys):
    words = "-m", files.folder, "-a", "mine", "-ctk", "q8_0", "-c", 64, "--no-optimize"
    with closing(Running(*words)) as running:
        assert running.client.chat.completions.create(model="mine", messages=CHAT, max_tokens=1)
        monkeypatch.setattr(Steps, "__call__", lambda *_: 1 / 0)
        assert running.post("/v1/completions", {"prompt": "a"})[0] == 503
        running.thread.join(120)
    log = capsys.readouterr().err
    assert running.status == 1 and "the server stopped: ZeroDivisionError" in log
    assert "KV cache: q8_0/bf16" in log and "a request may have 64 tokens" in log


def test_bad_options_are_refused(run, files):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        run.refuses("cannot listen", f"serve --port {taken.getsockname()[1]} -m", files.gguf)
    run.refuses("smallest KV cache", "serve --port 0 --kv-memory 1K -m", files.gguf)
    run.refuses("--ctx-size must be at most 512", "serve --port 0 -c 513 -m", files.gguf)
