"""Lays chats out with a model's own template, through transformers, and finds their answers."""

import json
from os.path import commonprefix
from typing import Any

from ._engine import InputError

Message = dict[str, Any]

# No template or tokenizer treats this text specially.
_PROBE = "7391~4052~6817"


class Template:
    def __init__(self, tokenizer_folder: str, date: str = "") -> None:
        try:
            import jinja2
            from transformers import AutoTokenizer
        except ImportError:
            raise InputError(
                "the model's chat template is run by transformers: pip install transformers jinja2"
            ) from None
        self._errors = (jinja2.TemplateError, TypeError, ValueError, LookupError)
        self._tokenizer = AutoTokenizer.from_pretrained(tokenizer_folder, trust_remote_code=False)
        self._defaults = {"date_string": date} if date else {}

    def lay_out(self, row: dict[str, Any]) -> dict[str, Any]:
        """`input_ids` as `apply_chat_template` gives them, and `labels` for the answers."""
        place, messages = row.pop("place"), row.pop("messages")
        try:
            given = row.pop("chat_template_kwargs", {})
            options = {
                **self._defaults,
                **row,
                **(json.loads(given) if type(given) is str else given),
            }
            if isinstance(options.get("enable_thinking"), str):  # From a table's cell.
                options["enable_thinking"] = json.loads(options["enable_thinking"].lower())
            return _Chat(self._tokenizer, messages, options).tokens()
        except InputError as error:
            raise InputError(f"{place}: {error}") from None
        except self._errors as error:
            raise InputError(f"{place}: the model's chat template refuses it: {error}") from None


class _Chat:
    def __init__(self, tokenizer: Any, messages: list[Message], options: dict[str, Any]) -> None:
        self._tokenizer, self._options = tokenizer, options
        self._counts = [m["role"] == "assistant" and m.pop("weight", 1) != 0 for m in messages]
        self._messages = messages

    def _render(self, messages: list[Message], **changes: Any) -> str:
        options = {**self._options, **changes}
        return str(self._tokenizer.apply_chat_template(messages, tokenize=False, **options))

    def _asking(self, messages: list[Message]) -> str:
        return self._render(messages, add_generation_prompt=True) if messages else ""

    def _ending(self) -> tuple[str, str]:
        """What closes a last answer, up to its end token, and what follows that."""
        probe = [{"role": "user", "content": "?"}, {"role": "assistant", "content": _PROBE}]
        _, found, after = self._render(probe).partition(_PROBE)
        if not found:
            raise InputError("the model's chat template does not show answers.")
        encoded = self._tokenizer(after, add_special_tokens=False, return_offsets_mapping=True)
        added = self._tokenizer.added_tokens_decoder
        pairs = zip(encoded.input_ids, encoded.offset_mapping, strict=True)
        ends = [end for token, (_, end) in pairs if token in added and after[:end].strip()]
        closing = after[: ends[0] if ends else None].rstrip()
        return closing, after[len(closing) :]

    def _span(self, text: str, at: int) -> tuple[int, int]:
        """Where the answer `at` starts and ends in the whole chat's text."""
        messages, (closing, trailer) = self._messages, self._ending()
        asked = self._asking(messages[:at])
        answered = self._render(messages[: at + 1]).removesuffix(trailer)
        if asked and text.startswith(asked) and text.startswith(answered):
            return len(asked), len(answered)

        # Some templates rewrite earlier turns once others follow. The answer is then what changes
        # when another takes its place.
        marked = [*messages[:at], {"role": "assistant", "content": _PROBE}, *messages[at + 1 :]]
        before, found, after = self._render(marked).partition(_PROBE)
        start = len(asked if asked and text.startswith(asked) else commonprefix([text, before]))
        if text.startswith(answered):
            return start, len(answered)
        if not found or not text.endswith(after):
            raise InputError(f"cannot tell where the template puts message {at + 1}.")
        return start, len(text) - len(after) + len(commonprefix([after, closing]))

    def _require_all_shown(self, text: str) -> None:
        for name in ("tools", "documents"):
            if self._options.get(name) and self._render(self._messages, **{name: None}) == text:
                raise InputError(f'the model\'s chat template has no place for "{name}".')
        for at, message in enumerate(self._messages):
            changed = list(self._messages)
            if "tool_calls" in message:
                what = '"tool_calls"'
                changed[at] = {key: item for key, item in message.items() if key != "tool_calls"}
            elif message["role"] not in ("user", "assistant"):
                what = f'the role "{message["role"]}"'
                changed[at] = {**message, "content": message["content"] + _PROBE}
            else:
                continue
            if self._render(changed) == text:
                raise InputError(f"the model's chat template has no place for {what}.")

    def _already_laid_out(self) -> tuple[str, list[tuple[int, int]]] | None:
        """A prompt that ends in the assistant's header must not get its markers again."""
        roles = [message["role"] for message in self._messages]
        if roles not in (["user"], ["user", "assistant"]):
            return None
        header = self._asking([{"role": "user", "content": _PROBE}]).partition(_PROBE)[2]
        prompt = self._messages[0]["content"]
        if not header.strip() or not prompt.endswith(header):
            return None
        if roles == ["user"]:
            return prompt, []
        closing = self._ending()[0]
        text = prompt + self._messages[1]["content"].removesuffix(closing) + closing
        return text, [(len(prompt), len(text))]

    def tokens(self) -> dict[str, Any]:
        messages = self._messages
        if not messages:
            return {"input_ids": []}
        is_question = messages[-1]["role"] != "assistant"
        if laid_out := self._already_laid_out():
            text, spans = laid_out
        else:
            text = self._render(messages)
            self._require_all_shown(text)
            spans = [self._span(text, at) for at, counts in enumerate(self._counts) if counts]
            if is_question and (asked := self._asking(messages)).startswith(text):
                text = asked
        encoded = self._tokenizer(text, add_special_tokens=False, return_offsets_mapping=True)
        ids, ends = encoded.input_ids, [end for _, end in encoded.offset_mapping]
        # A token counts if any of it is answer. Offsets may leave out a token's leading space, and
        # the bytes of one character share theirs, so a token starts where the one before ends.
        labels = [
            token
            if any(end > first and min(start, end - 1) < last for first, last in spans)
            else -100
            for token, start, end in zip(ids, [0, *ends], ends, strict=False)
        ]
        row: dict[str, Any] = {"input_ids": ids, "labels": labels}
        if is_question:
            row["prompt_length"] = len(ids)
        elif not self._counts[-1] and not laid_out:
            start = self._span(text, len(messages) - 1)[0]
            row["prompt_length"] = max(1, sum(end <= start for end in ends))
        return row
