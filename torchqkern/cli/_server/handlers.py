"""transformers' handlers of the three endpoints, which here check a request before it runs."""

import json
from inspect import signature
from typing import Any

from fastapi.responses import JSONResponse
from transformers import PreTrainedTokenizerBase
from transformers.cli.serving.chat_completion import ChatCompletionHandler
from transformers.cli.serving.completion import CompletionHandler
from transformers.cli.serving.response import ResponseHandler
from transformers.cli.serving.utils import BaseHandler

from torchqkern.cli._server import fields, stops

# A request is not tokenized if it has more than these, and these for each token that it may have.
_CHARACTERS, _CHARACTERS_PER_TOKEN = 1 << 16, 64
_NOT_FOR_A_TEMPLATE = set(signature(PreTrainedTokenizerBase.apply_chat_template).parameters)
_NOT_FOR_A_TEMPLATE -= {"documents"}
_TEXT_PARTS = ("text", "input_text", "output_text")


def most_characters(tokens: int) -> int:
    return _CHARACTERS + _CHARACTERS_PER_TOKEN * tokens


def _check_messages(messages: list[Any]) -> None:
    if not messages:
        raise ValueError("a chat needs at least one message")
    for message in messages:
        if not isinstance(message, dict) or not isinstance(message.get("role"), str):
            raise ValueError(f"each message must be an object with a role, got {message!r:.60}")
        content = message.get("content")
        if not isinstance(content, str | list | None):
            raise ValueError(f"a message's content must be text, got {content!r:.60}")
        for part in content if isinstance(content, list) else ():
            if not isinstance(part, dict) or part.get("type") not in _TEXT_PARTS:
                raise ValueError(f"this model takes only text, got {part!r:.60}")


class _Checked(BaseHandler):
    model_manager: Any
    text_field: str

    async def handle_request(self, body: dict[str, Any], request_id: str) -> Any:
        try:
            return await super().handle_request(body, request_id)  # type: ignore[misc]
        except (LookupError, TypeError, AttributeError, RecursionError) as error:
            # transformers reads nested parts, such as tools and their calls, unchecked.
            raise ValueError(f"the request is malformed: {error!r:.200}") from error

    def _validate_request(self, body: dict[str, Any]) -> None:
        fields.check(body)
        for name in ("messages", "prompt", "input"):
            if (body.get(name) is None) == (name == self.text_field):
                need = "needs" if name == self.text_field else "does not take"
                raise ValueError(f"this endpoint {need} the field {name!r}")
        text, longest = json.dumps(body, ensure_ascii=False), self.model_manager.engine.longest
        if len(text) > most_characters(longest):
            raise ValueError(
                f"the request has {len(text):,} characters, and may have {longest:,} tokens"
            )
        text.encode()  # half a surrogate pair is JSON, but not text
        if taken := _NOT_FOR_A_TEMPLATE.intersection(body.get("chat_template_kwargs") or ()):
            raise ValueError(f"chat_template_kwargs cannot set {', '.join(sorted(taken))}")

    def render_messages(self, engine: Any, messages: list[Any], body: dict[str, Any]) -> Any:
        if not engine.processor.chat_template:
            raise ValueError(
                "this model has no chat template: use /v1/completions, or start the server with "
                "--chat-template-file"
            )
        _check_messages(messages)
        return super().render_messages(engine.for_chats, messages, body)

    def _build_generation_kwargs(self, body: dict[str, Any], _: Any) -> dict[str, Any]:
        engine = self.model_manager.engine
        return fields.settings(body, engine.args, engine.manager.vocabulary)

    def _check_prompt_length(self, engine: Any, inputs: Any) -> None:
        """A stream's status is sent before its request runs."""
        ids = engine.manager.checked(inputs["input_ids"], None)
        if len(ids) >= engine.longest:
            raise ValueError(
                f"the prompt has {len(ids):,} tokens, and the KV cache allows {engine.longest:,} "
                "with the answer"
            )


class Chat(_Checked, ChatCompletionHandler):
    text_field = "messages"

    async def _non_streaming(
        self, request_id: str, engine: Any, inputs: Any, generation_kwargs: Any, tools: Any = None
    ) -> JSONResponse:
        """Where it parses reasoning and tool calls, transformers reads the text from the tokens."""
        whole = await super()._non_streaming(request_id, engine, inputs, generation_kwargs, tools)
        answer = json.loads(bytes(whole.body))
        message = answer["choices"][0]["message"]
        for name in message.keys() & {"content", "reasoning_content"}:
            message[name] = stops.before(message[name], generation_kwargs["stop"])
        return JSONResponse(answer)


class Completions(_Checked, CompletionHandler):
    text_field = "prompt"


class Responses(_Checked, ResponseHandler):
    text_field = "input"
