"""A tokenizer's chat template: rendering messages, and turning the result into token ids.

Only the template writes control tokens. One that a message spells is put out of the template's
sight, under characters that Unicode keeps out of all text, and comes back as ordinary text.
"""

import datetime
import json
import re
import threading
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate, pairwise
from typing import Any

import numpy as np

from tokenmill import InputError
from tokenmill.common.display import first_line
from tokenmill.data.chat.conversation import BrokenConversation, Message
from tokenmill.data.formats.shard import Integers
from tokenmill.data.tokenizer import ROLES, Tokenizer

Span = tuple[int, int]  # of characters

CONTROL = "\ufdd0"  # on both sides of a control token that the template wrote
ESCAPE = "\ufdd1"  # on both sides of the number of one that a message spells
STAND_IN = "\ufdd2"  # for a message's content, to see where that goes
RESERVED = re.compile(f"[{CONTROL}{ESCAPE}{STAND_IN}]")
CLOCK = re.compile(r"""strftime_now\(\s*(["'])(.*?)\1\s*\)""")
GENERATION_MARK = re.compile(r"\{%-?\s*generation\s*-?%\}")
# In Transformers 5.17, all threads share the state that tracks a template's marks. Rendering is
# pure Python, so taking turns costs nothing.
RENDERING = threading.Lock()


@dataclass(frozen=True)
class Rendering:
    text: str  # in which the messages' own spellings of control tokens are still escaped
    targets: Sequence[Span] = ()
    shortened: int = 0  # the answers of which the template has left something out


def _on(day: datetime.date, source: str) -> str:
    """The template, with that day where it would read the clock."""
    return CLOCK.sub(lambda call: json.dumps(day.strftime(call[2])), source)


class ChatTemplate:
    def __init__(self, tokenizer: Tokenizer, today: datetime.date | None = None) -> None:
        """A template that writes the date gets `today`."""
        self.tokenizer = tokenizer
        stored = tokenizer.settings["chat_template"]
        self.sources: dict[str, str] = {"default": stored}
        if isinstance(stored, list):
            self.sources = {each["name"]: each["template"] for each in stored}
        if today:
            self.sources = {name: _on(today, source) for name, source in self.sources.items()}

    def source_for(self, tools: Any) -> str:
        """Transformers chooses in the same way."""
        name = "tool_use" if tools and "tool_use" in self.sources else "default"
        if name not in self.sources:
            raise InputError(
                f"The tokenizer's chat templates are {', '.join(self.sources)}. Name one default."
            )
        return self.sources[name]

    def prompt(self, messages: list[Message]) -> list[int]:
        """The ids after which the assistant answers."""
        rendering = self.render(self.escaped(messages), add_generation_prompt=True)
        return self.encode([rendering])[0][0].tolist()

    def render(
        self, messages: list[Message], tools: Any = None, add_generation_prompt: bool = False
    ) -> Rendering:
        """Of messages that are `escaped`. The targets are what the template marks, if it does."""
        # Transformers' own renderer, which runs a template in a sandbox.
        from jinja2 import TemplateSyntaxError
        from transformers.utils.chat_template_utils import render_jinja_template

        source = self.source_for(tools)
        settings = self.tokenizer.settings
        try:
            with RENDERING:
                texts, spans = render_jinja_template(
                    [messages],
                    tools=tools,
                    chat_template=source,
                    return_assistant_tokens_mask=bool(GENERATION_MARK.search(source)),
                    add_generation_prompt=add_generation_prompt,
                    **{role: settings[role] for role in ROLES if role in settings},
                )
        except TemplateSyntaxError as error:
            raise InputError(f"The chat template cannot be read: {error}. Fix it.") from error
        except Exception as error:  # a template raises what it likes
            raise BrokenConversation(f"the chat template says: {first_line(error)}") from error
        return Rendering(texts[0], spans[0] if spans else ())

    # Control tokens.

    @cached_property
    def controls(self) -> list[str]:
        """The special tokens, and any other added ones that enclose a question."""
        added = self.tokenizer.backend.get_added_tokens_decoder().values()
        asked = self.render([{"role": "user", "content": STAND_IN}], add_generation_prompt=True)
        before, _, after = map(str.strip, asked.text.partition(STAND_IN))
        names = self.tokenizer.control_tokens | {
            token.content
            for token in added
            if before.endswith(token.content) or after.startswith(token.content)
        }
        return sorted(names, key=lambda name: (-len(name), name))  # the longest matches first

    @cached_property
    def control_pattern(self) -> re.Pattern[str]:
        return re.compile("|".join(map(re.escape, self.controls)) or "(?!)")

    def escaped(self, value: Any) -> Any:
        """Messages or tools, in which no text spells a control token."""
        if isinstance(value, dict):
            return {self.escaped(key): self.escaped(item) for key, item in value.items()}
        if isinstance(value, list):
            return list(map(self.escaped, value))
        if not isinstance(value, str):
            return value
        reserved = RESERVED.search(value)
        if reserved:
            raise BrokenConversation(f"it holds U+{ord(reserved[0]):X}, which is no character")
        return self.control_pattern.sub(
            lambda found: f"{ESCAPE}{self.controls.index(found[0])}{ESCAPE}", value
        )

    def encode(self, renderings: Sequence[Rendering]) -> list[tuple[Integers, Integers]]:
        """Each one's ids, and whether each is a target: as in Transformers, if it touches one.

        A rendering is tokenized whole, since a token may reach over the start of an answer.
        """
        texts = []
        edges = []  # of the targets
        for rendering in renderings:
            cuts = [0, *(edge for span in rendering.targets for edge in span), len(rendering.text)]
            parts = [self._for_backend(rendering.text[start:end]) for start, end in pairwise(cuts)]
            texts.append("".join(parts))
            edges.append(list(accumulate(map(len, parts)))[:-1])

        results = []
        encodings = self._backend.encode_batch(texts, add_special_tokens=False)
        for encoding, own_edges in zip(encodings, edges, strict=True):
            starts, ends = np.array(encoding.offsets, np.int64).reshape(-1, 2).T
            is_target = np.zeros(len(starts), bool)
            for first, last in zip(own_edges[::2], own_edges[1::2], strict=True):
                is_target |= (starts < last) & (ends > first)
            is_target[:1] = False  # nothing precedes it
            results.append((np.array(encoding.ids, np.int32), is_target))
        return results

    @cached_property
    def _backend(self) -> Any:
        return self.tokenizer.backend_with_marked(self.controls, CONTROL)

    def _for_backend(self, text: str) -> str:
        marked = self.control_pattern.sub(lambda found: f"{CONTROL}{found[0]}{CONTROL}", text)
        return re.sub(f"{ESCAPE}(\\d+){ESCAPE}", lambda found: self.controls[int(found[1])], marked)
