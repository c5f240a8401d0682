"""From Python arguments to request messages."""

import json
import operator
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, fields
from typing import Any, TypeAlias, TypedDict

from anyshard.v1 import inference_pb2 as pb

Message: TypeAlias = Mapping[str, Any]
"""As in OpenAI's API, such as {"role": "user", "content": "Hello"}."""


@dataclass(frozen=True)
class Chat:
    """A conversation, for the model's chat template. The fields are as in the HTTP API."""

    messages: Sequence[Message]
    tools: Sequence[Mapping[str, Any]] | None = None
    tool_choice: str | Mapping[str, Any] | None = None
    chat_template_kwargs: Mapping[str, Any] | None = None
    add_generation_prompt: bool | None = None
    continue_final_message: bool | None = None
    reasoning_effort: str | None = None
    parallel_tool_calls: bool | None = None


Prompt: TypeAlias = str | Iterable[int] | Chat
"""Text, token ids or a conversation."""


class Params(TypedDict, total=False):
    """The fields of SamplingParams, Constraint and GenerateRequest. None means unset."""

    model: str | None
    """An adapter's name."""
    temperature: float | None
    top_k: int | None
    top_p: float | None
    min_p: float | None
    repetition_penalty: float | None
    presence_penalty: float | None
    frequency_penalty: float | None
    logit_bias: Mapping[int, float] | None
    seed: int | None
    max_tokens: int | None
    min_tokens: int | None
    stop: str | Sequence[str] | None
    stop_token_ids: Sequence[int] | None
    ignore_eos: bool | None
    include_stop_in_output: bool | None
    keep_special_tokens: bool | None
    logprobs: int | None
    prompt_logprobs: int | None
    return_prompt_token_ids: bool | None
    truncate_prompt_tokens: int | None
    priority: int | None
    cache_salt: str | None
    request_id: str | None
    add_special_tokens: bool | None
    bad_words: str | Sequence[str] | None
    allowed_token_ids: Sequence[int] | None
    # At most one of these five.
    json_object: bool | None
    json_schema: Mapping[str, Any] | str | None
    regex: str | None
    choice: Sequence[str] | None
    grammar: str | None


class EmbedParams(TypedDict, total=False):
    """The fields of EmbedRequest in inference.proto. None means unset."""

    model: str | None
    dimensions: int | None
    truncate_prompt_tokens: int | None
    priority: int | None
    cache_salt: str | None
    request_id: str | None


def as_chat(messages: Sequence[Message] | Chat) -> Chat:
    return messages if isinstance(messages, Chat) else Chat(messages)


def _jsonable(value: object) -> object:
    """The json module knows only dictionaries, lists and tuples."""
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, Sequence) and not isinstance(value, bytes | bytearray):
        return list(value)
    raise TypeError(f"a chat is sent as JSON, which cannot hold {type(value).__name__}")


def prompt_message(prompt: Prompt, add_special_tokens: bool | None) -> pb.Prompt:
    message = pb.Prompt(add_special_tokens=add_special_tokens)
    if isinstance(prompt, str):
        message.text = prompt
    elif isinstance(prompt, Chat):
        values = {field.name: getattr(prompt, field.name) for field in fields(prompt)}
        given = {name: value for name, value in values.items() if value is not None}
        message.chat.openai_json = json.dumps(given, ensure_ascii=False, default=_jsonable)
    elif isinstance(prompt, bytes | bytearray):
        raise TypeError("decode the prompt first: its bytes would be taken for token ids")
    else:
        try:
            ids = list(map(operator.index, prompt))
        except TypeError as error:
            raise TypeError(f"a prompt is text, token ids or Chat(messages): {error}") from None
        message.token_ids.CopyFrom(pb.TokenIds(ids=ids))
    return message


def _take_constraint(params: dict[str, Any]) -> pb.Constraint | None:
    kinds = {name: params.pop(name, None) for name in pb.Constraint.DESCRIPTOR.fields_by_name}
    given = {name: value for name, value in kinds.items() if value not in (None, False)}
    if len(given) > 1:
        raise TypeError(f"give only one of {' and '.join(given)}")
    if not isinstance(given.get("json_schema", ""), str):
        given["json_schema"] = json.dumps(given["json_schema"], default=_jsonable)
    if isinstance(given.get("choice"), str):
        raise TypeError("choice is a list of texts")
    if "choice" in given:
        given["choice"] = pb.Constraint.Choices(texts=given["choice"])
    return pb.Constraint(**given) if given else None


def embed_request(inputs: Sequence[str | Iterable[int]], params: EmbedParams) -> pb.EmbedRequest:
    if isinstance(inputs, str):
        raise TypeError("inputs is a list: each character would be embedded by itself")
    return pb.EmbedRequest(inputs=[prompt_message(one, None) for one in inputs], **params)


def generate_request(prompt: Prompt, n: int, params: Params) -> pb.GenerateRequest:
    rest: dict[str, Any] = dict(params)
    if unknown := sorted(rest.keys() - Params.__optional_keys__):
        known = ", ".join(Params.__annotations__)
        raise TypeError(f"unknown parameter {unknown[0]!r}; there are: {known}")
    for name in ("stop", "bad_words"):
        if isinstance(rest.get(name), str):
            rest[name] = [rest[name]]  # Or each character would be an item.
    rest["constraint"] = _take_constraint(rest)
    request = pb.GenerateRequest(
        prompt=prompt_message(prompt, rest.pop("add_special_tokens", None)), n=n
    )
    for name, value in rest.items():
        in_sampling = name in pb.SamplingParams.DESCRIPTOR.fields_by_name
        target: Any = request.sampling if in_sampling else request
        try:
            target.MergeFrom(type(target)(**{name: value}))
        except (TypeError, ValueError) as error:
            kind = TypeError if isinstance(error, TypeError) else ValueError
            raise kind(f"{name}: {error}") from None
    return request
