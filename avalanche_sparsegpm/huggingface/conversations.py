"""Reference conversations that a language model writes itself, or plain text if it has no chat template."""

import re
from collections.abc import Mapping, Sequence
from itertools import cycle, islice
from typing import Any

import torch

from ..core.distillation.sparse_teacher import ReferenceSequence, record_teacher
from .language_model import LanguageModel

Messages = Sequence[Mapping[str, Any]]

CHUNK_SIZE = 32
_REQUEST_LENGTH, _REPLY_LENGTH, _TEXT_LENGTH = 32, 24, 64
_TEXT_PROMPT_LENGTH = 8
_FIRST_REPLY_TOKEN_WEIGHT = 0.15
_PLACEHOLDER = "SPARSEGPMCONTENT"
_SENTENCE_END = re.compile(r"[.?!](?=\s)|[。？！]")


class TextWriter:
    """Samples text from the start token. A subclass changes the prompts.

    Attributes:
        start_token_ids: The tokens that every self-written sequence begins with.
        continuation_length: The maximum number of tokens per sequence on which the teacher is recorded.
        first_token_weight: As for `TokenDistillation`.
    """

    continuation_length, first_token_weight = _TEXT_LENGTH, 0.0

    def __init__(self, model: LanguageModel, tokenizer: Any) -> None:
        self.model, self.tokenizer = model, tokenizer
        configured = getattr(model.model.generation_config, "eos_token_id", None)
        self.stop_token_ids = self._filter_token_ids(
            tokenizer.eos_token_id, *(configured if isinstance(configured, list | tuple) else [configured])
        )
        self.start_token_ids = self._get_start_token_ids()

    def get_settings(self) -> list[Any]:
        """Returns what determines the self-written sequences, apart from the model."""
        return [self.start_token_ids, self.stop_token_ids, self.continuation_length]

    def write_chunk(self, seed: int) -> list[ReferenceSequence]:
        return self._continue_prompts(self._write_prompts(seed), seed)

    def convert_references(self, references: Sequence[str | Messages]) -> list[ReferenceSequence]:
        """Records the teacher on the user's texts, which are split into windows."""
        length, windows = min(self.continuation_length, self.model.context_length - 1), []
        for text in references:
            if not isinstance(text, str):
                raise ValueError("reference contains a conversation, but the tokenizer has no chat template.")
            token_ids = self._encode_text(text)
            windows += [token_ids[start : start + length] for start in range(0, len(token_ids), length)]
        return self._record_teacher([self.start_token_ids] * len(windows), windows)

    def get_report_prompt(self, sequence: ReferenceSequence) -> list[int]:
        return sequence.token_ids[:-1][: min(_TEXT_PROMPT_LENGTH, self.model.context_length // 2)].tolist()

    def decode_report_prompt(self, sequence: ReferenceSequence) -> str:
        return self._decode_tokens(self.get_report_prompt(sequence))

    def write_greedy_replies(self, sequences: Sequence[ReferenceSequence]) -> list[str]:
        prompts = [self.get_report_prompt(sequence) for sequence in sequences]
        replies = self.model.generate_continuations(prompts, _REPLY_LENGTH, self.stop_token_ids, None)
        return [self._decode_tokens(reply) for reply in replies]

    def _get_start_token_ids(self) -> list[int]:
        configured = getattr(self.model.config, "bos_token_id", None)
        if token_ids := self._filter_token_ids(self.tokenizer.bos_token_id, configured, *self.stop_token_ids):
            return token_ids[:1]
        raise ValueError("The tokenizer has no chat template and no start token. Set tokenizer.bos_token.")

    def _write_prompts(self, seed: int) -> list[list[int]]:
        return [self.start_token_ids] * CHUNK_SIZE

    def _continue_prompts(self, prompts: list[list[int]], seed: int) -> list[ReferenceSequence]:
        replies = self.model.generate_continuations(prompts, self.continuation_length, self.stop_token_ids, 2 * seed)
        return self._record_teacher(prompts, replies)

    def _record_teacher(self, prompts: list[list[int]], continuations: list[list[int]]) -> list[ReferenceSequence]:
        with self.model.enter_inference_mode():
            return record_teacher(self.model.compute_logits, prompts, continuations)

    def _filter_token_ids(self, *candidates: int | None) -> list[int]:
        vocabulary = range(self.model.config.vocab_size)
        return list(dict.fromkeys(token for token in candidates if token is not None and token in vocabulary))

    def _encode_text(self, text: str) -> list[int]:
        return self.tokenizer.encode(text, add_special_tokens=False)  # a template renders its own BOS

    def _decode_tokens(self, token_ids: list[int]) -> str:
        return self.tokenizer.decode(token_ids, skip_special_tokens=True)


class ConversationWriter(TextWriter):
    """Renders the chat template up to the open user turn, and samples a request and then the reply."""

    continuation_length, first_token_weight = _REPLY_LENGTH, _FIRST_REPLY_TOKEN_WEIGHT

    def __init__(self, model: LanguageModel, tokenizer: Any, template: str | None) -> None:
        self._template = template
        rendered = tokenizer.apply_chat_template(
            _create_request(_PLACEHOLDER), chat_template=template, tokenize=False, add_generation_prompt=True
        )
        if _PLACEHOLDER not in rendered:
            raise ValueError(f"The chat template omits the content of a user message: it renders {rendered!r}.")
        self._prefix, _, self._suffix = rendered.partition(_PLACEHOLDER)
        super().__init__(model, tokenizer)
        answered = [*_create_request("?"), {"role": "assistant", "content": _PLACEHOLDER}]
        reply_suffix = self._render_messages(answered, add_generation_prompt=False).partition(_PLACEHOLDER)[2]
        self.stop_token_ids = self._filter_token_ids(*self.stop_token_ids, *self._find_delimiter(reply_suffix))
        self._request_stop_token_ids = self._filter_token_ids(*self.stop_token_ids, *self._find_delimiter(self._suffix))
        free_length = model.context_length - len(self.start_token_ids) - len(self._encode_text(self._suffix))
        if free_length < 2:
            raise ValueError(f"The chat template fills the model's context of {model.context_length} tokens.")
        self._request_length = min(_REQUEST_LENGTH, free_length // 2)
        self.continuation_length = min(_REPLY_LENGTH, free_length // 2)

    def get_settings(self) -> list[Any]:
        return [*super().get_settings(), self._prefix, self._suffix, self._request_length]

    def convert_references(self, references: Sequence[str | Messages]) -> list[ReferenceSequence]:
        """Lets the model reply to the user's prompts. It rewrites the last turn of a conversation that has a reply."""
        conversations = [_create_request(item) if isinstance(item, str) else list(item) for item in references]
        return self._continue_prompts(
            [self._encode_prompt(turns[:-1] if turns[-1]["role"] == "assistant" else turns) for turns in conversations],
            seed=0,
        )

    def get_report_prompt(self, sequence: ReferenceSequence) -> list[int]:
        return sequence.token_ids[: sequence.prompt_length].tolist()

    def decode_report_prompt(self, sequence: ReferenceSequence) -> str:
        prefix, suffix = (self._decode_tokens(self._encode_text(text)).strip() for text in (self._prefix, self._suffix))
        return super().decode_report_prompt(sequence).strip().removeprefix(prefix).removesuffix(suffix).strip()

    def _get_start_token_ids(self) -> list[int]:
        # A trailing space belongs to the next token in most vocabularies.
        return self._encode_text(self._prefix.rstrip(" ")) or super()._get_start_token_ids()

    def _write_prompts(self, seed: int) -> list[list[int]]:
        first_token_ids = self._sample_first_tokens(seed)
        requests = self.model.generate_continuations(
            [[*self.start_token_ids, token] for token in first_token_ids],
            max(self._request_length - 1, 1),
            self._request_stop_token_ids,
            2 * seed + 1,
        )
        prompts = []
        for first_token_id, token_ids in zip(first_token_ids, requests, strict=True):
            is_complete = token_ids[-1] in self._request_stop_token_ids
            text = self._decode_tokens([first_token_id, *(token_ids[:-1] if is_complete else token_ids)])
            if self._suffix.strip():  # a template's delimiter may be plain text
                text = text.partition(self._suffix.strip())[0]
            # An unfinished request ends after its first sentence, so that short requests are represented too.
            if not is_complete and (match := _SENTENCE_END.search(text)):
                text = text[: match.end()]
            prompts.append(self._encode_prompt(_create_request(text.strip())))
        return prompts

    def _sample_first_tokens(self, seed: int) -> list[int]:
        """Samples without replacement, because a chat model may begin nine of ten requests with the same two words."""
        with self.model.enter_inference_mode():
            logits = self.model.compute_logits(torch.tensor([self.start_token_ids]), 1)[0, -1].float().cpu()
        scores = logits - torch.empty_like(logits).exponential_(generator=torch.Generator().manual_seed(seed)).log()
        scores[self._request_stop_token_ids] = -torch.inf
        return list(islice(cycle(scores.argsort(descending=True)[:CHUNK_SIZE].tolist()), CHUNK_SIZE))  # Gumbel top-k

    def _render_messages(self, messages: Messages, add_generation_prompt: bool) -> str:
        return self.tokenizer.apply_chat_template(
            messages, chat_template=self._template, tokenize=False, add_generation_prompt=add_generation_prompt
        )

    def _encode_prompt(self, messages: Messages) -> list[int]:
        """Truncates on the left, so that the reply fits in the context."""
        token_ids = self._encode_text(self._render_messages(messages, add_generation_prompt=True))
        return token_ids[self.continuation_length - self.model.context_length :] or self.start_token_ids

    def _find_delimiter(self, suffix: str) -> list[int]:
        """Returns the token that ends a turn, unless the template ends it with plain text."""
        return [
            token for token in self._encode_text(suffix.strip())[:1] if token in self.tokenizer.added_tokens_decoder
        ]


def create_writer(model: LanguageModel, processing_class: Any) -> TextWriter:
    """`processing_class` is a tokenizer, or a processor that holds one."""
    tokenizer = getattr(processing_class, "tokenizer", processing_class)
    if not hasattr(tokenizer, "encode"):
        raise ValueError("RetentionCallback needs the tokenizer. Pass Trainer(..., processing_class=tokenizer).")
    if tokenizer.chat_template:
        return ConversationWriter(model, tokenizer, None)
    template = getattr(processing_class, "chat_template", None)
    return ConversationWriter(model, tokenizer, template) if template else TextWriter(model, tokenizer)


def _create_request(content: str) -> list[Mapping[str, Any]]:
    return [{"role": "user", "content": content}]
