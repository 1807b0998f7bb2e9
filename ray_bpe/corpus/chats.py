"""Conversations as documents. A reader passes each on as JSON, for a chat template to lay out."""

from typing import Any

import msgspec

from ray_bpe.settings.inputs import ReadOptions

TOOLS_FIELD = "tools"


class ChatReading(ReadOptions):
    """Its text field holds a list of messages. A document is the JSON of `[messages, tools]`."""

    __hash__ = ReadOptions.__hash__


def chat_document(messages: Any, tools: Any) -> bytes:
    """Either may be JSON text, as in CSV. A `ValueError` says what the record has instead."""
    try:
        messages, tools = (
            msgspec.json.decode(value) if isinstance(value, str) and value else value
            for value in (messages, tools)
        )
    except (ValueError, RecursionError):
        raise ValueError("has text where a list of messages or of tools belongs") from None
    if messages in (None, "", []):
        return b""
    if not isinstance(messages, list):
        raise ValueError("has no list of messages")
    for message in messages:
        if not (isinstance(message, dict) and isinstance(message.get("role"), str)):
            keys = f" (its fields: {list(message)[:8]})" if isinstance(message, dict) else ""
            raise ValueError(f"has a message with no 'role'{keys}")
    try:
        return msgspec.json.encode((messages, tools or None))
    except UnicodeEncodeError:
        raise ValueError("has invalid text (bad bytes or a lone surrogate)") from None
