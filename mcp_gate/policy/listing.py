"""Taking what a caller may not use out of an upstream's lists.

Lists are known by their shape, not by the request they answer: a resumed stream replays answers
to earlier requests, and a reused request id can steer one onto the stream of another call.
Whatever stays is copied byte for byte.
"""

import re
from collections.abc import Sequence
from typing import Self

import msgspec
from msgspec import Raw

from mcp_gate.errors import Reason, Refusal
from mcp_gate.model import Caller, Message
from mcp_gate.policy.policy import Policy
from mcp_gate.policy.targets import LIST_METHODS, Completion, completion_in
from mcp_gate.protocol.jsonrpc import COMPLETE, despite_lone_surrogates
from mcp_gate.scanner import LARGE, give_way

MAX_SUGGESTIONS = 100  # The specification's own limit.
# A result's member, the rules that govern it, and the member that names each of its items.
_LISTS = {
    "tools": ("tools", "name"),
    "prompts": ("prompts", "name"),
    "resources": ("resources", "uri"),
    "resourceTemplates": ("resources", "uriTemplate"),
}
# It may also end with the text in which it is looked for, since that can be a window on more.
_LIST_START = re.compile(
    rb'"(?:tools|prompts|resources|resourceTemplates|completion)"\s*+(?::\s*+)?+(?:[\[{]|\Z)'
)
_OVERLAP = len('"resourceTemplates"')
is_tool_result = re.compile(rb'"result"\s*:\s*\{[^\[]{0,4096}?"content"\s*:\s*\[').search


class _Item(msgspec.Struct, gc=False):
    name: object = None
    uri: object = None
    uriTemplate: object = None


_decode_message = msgspec.json.Decoder(dict[str, Raw] | list[Raw]).decode
_decode_object = msgspec.json.Decoder(dict[str, Raw]).decode
_decode_list = msgspec.json.Decoder(list[Raw] | None).decode
_decode_items = msgspec.json.Decoder(list[_Item] | None).decode
_encode = msgspec.json.encode


class ListFilter:
    """Rewrites the JSON-RPC messages in one answer."""

    __slots__ = ("_caller", "_completions", "_policy", "expects_list")

    def __init__(
        self,
        policy: Policy,
        caller: Caller,
        expects_list: bool,
        completions: Sequence[Completion] | None,
    ) -> None:
        self.expects_list = expects_list
        self._policy = policy
        self._caller = caller
        self._completions = completions  # None if the answer is to no completion request.

    @classmethod
    def needed(cls, policy: Policy, caller: Caller, message: Message, shared: bool) -> Self | None:
        """`shared` tells whether the upstream could put other requests' answers into this one."""
        expects_list = False
        completions: list[Completion] | None = None
        for call in message.calls:
            if call.method in LIST_METHODS:
                expects_list = True
            elif call.method == COMPLETE:
                expects_list, completions = True, completions or []
                completions += filter(None, [completion_in(call)])
        return cls(policy, caller, expects_list, completions) if expects_list or shared else None

    def passes(self, event_name: bytes) -> bool:
        return True

    def concerns(self, data: bytes) -> bool:
        if self.expects_list:
            return True
        start = 0
        while True:
            found = _LIST_START.search(data, start, start + LARGE + _OVERLAP)
            if found and _LIST_START.match(data, found.start()):
                return True
            if (start := start + LARGE) >= len(data):
                return False
            give_way()

    def rewrite(self, data: bytes) -> bytes | None:
        """The filtered message or batch, or None if it holds no list."""
        try:
            return despite_lone_surrogates(self._rewrite, data)
        except (ValueError, RecursionError):
            if not self.expects_list and is_tool_result(data):  # With NaN in it, say.
                return None
            raise Refusal(Reason.upstream_broken, "a list is not valid JSON to filter") from None

    def _rewrite(self, data: bytes) -> bytes | None:
        message = _decode_message(data)
        if isinstance(message, dict):
            return self._message(message)
        members = [self._message(_decode_object(member)) for member in message]
        if not any(members):
            return None
        return _encode(
            [Raw(new) if new else old for new, old in zip(members, message, strict=True)]
        )

    def _message(self, message: dict[str, Raw]) -> bytes | None:
        if "result" not in message or memoryview(message["result"])[0] != ord("{"):
            return None
        give_way()
        result = _decode_object(message["result"])
        if "content" in result and not self.expects_list:  # A tool's result may have any members.
            return None
        filtered: dict[str, object] = {
            key: self._visible(result[key], kind, named_by)
            for key, (kind, named_by) in _LISTS.items()
            if key in result and kind in self._policy.rule_sets
        }
        if "completion" in result and self._has_rules_for_completion():
            filtered["completion"] = self._completion(_decode_object(result["completion"]))
        if not filtered:
            return None
        if "cacheScope" in result:
            filtered["cacheScope"] = "private"
        return _encode({**message, "result": {**result, **filtered}})

    def _visible(self, items: Raw, kind: str, named_by: str) -> list[Raw]:
        names = [getattr(item, named_by) for item in _decode_items(items) or ()]
        give_way()
        shows, caller = self._policy.shows, self._caller
        return [
            raw
            for raw, name in zip(_decode_list(items) or (), names, strict=True)
            if isinstance(name, str) and shows(caller, kind, name)
        ]

    def _has_rules_for_completion(self) -> bool:
        return "resources" in self._policy.rule_sets and self._completions != []

    def _completion(self, completion: dict[str, Raw]) -> dict[str, object]:
        """A broad template must not suggest the names of denied resources.

        A replayed or batched answer does not say which template it is for, so it suggests nothing.
        """
        values = msgspec.json.decode(completion.get("values", b"[]"), type=list[str])
        kept = [value for value in values[:MAX_SUGGESTIONS] if self._may_suggest(value)]
        if len(kept) < len(values):
            completion.pop("total", None)
        return {**completion, "values": kept}

    def _may_suggest(self, value: str) -> bool:
        if self._completions is None or len(self._completions) > 1:
            return False
        uri = self._completions[0].uri(value)
        return uri is not None and self._policy.shows(self._caller, "resources", uri)
