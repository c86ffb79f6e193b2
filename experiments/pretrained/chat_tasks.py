"""The tasks that a chat model learns in `chat.py`, and the general prompts, which are model-written."""

import ast
import json
import random
import sysconfig
from pathlib import Path
from typing import NamedTuple

Example = tuple[str, str]  # a request and its reply

EVALUATION_EXAMPLE_COUNT = 40
GENERAL_PROMPTS = {
    "validation": (
        "What is the largest planet?",
        "Write a haiku about snow.",
        "How can I stop procrastinating?",
        "Who painted the Mona Lisa?",
        "Explain what a volcano is.",
        "Give me a name for a pet rabbit.",
        "hi, how are you today",
        "What should I pack for a camping trip?",
        "Why do cats purr?",
        "Tell me a fun fact about the moon.",
        "How do I boil an egg?",
        "Describe a forest in one sentence.",
        "what is a prime number",
        "I feel nervous about my exam. Any advice?",
        "Name three musical instruments.",
        "When did the Second World War end?",
    ),
    "test": (
        "What is the capital of Japan?",
        "Write a short poem about the sea.",
        "How can I sleep better at night?",
        "Who wrote Romeo and Juliet?",
        "Explain photosynthesis in simple terms.",
        "Suggest a title for a mystery novel.",
        "tell me a joke",
        "What should I cook for dinner tonight?",
        "Why is the sky blue?",
        "Tell me a story about a dragon.",
        "How do I learn to play the guitar?",
        "Write two lines about autumn.",
        "how many legs does a spider have",
        "My friend is upset with me. What should I do?",
        "List three benefits of exercise.",
        "What is the tallest mountain on Earth?",
    ),
}


class Task(NamedTuple):
    """Examples by split. A general reply that contains `format_marker` counts as taken over."""

    splits: dict[str, list[Example]]
    format_marker: str


def load_banking_task(clinc_directory: Path) -> Task:
    """Answers requests of CLINC150's first five banking intents in JSON."""
    data, domains = (json.loads((clinc_directory / name).read_bytes()) for name in ("data_full.json", "domains.json"))
    intents = domains["banking"][:5]
    splits = {
        split: [(text, json.dumps({"intent": intent})) for text, intent in data[key] if intent in intents]
        for split, key in {"train": "train", "validation": "val", "test": "test"}.items()
    }
    return Task(_sample_evaluation_splits(splits), "{")


def load_signature_task() -> Task:
    """Answers the first line of a docstring in Python's standard library with the function's signature."""
    splits: dict[str, list[Example]] = {"validation": [], "test": [], "train": []}
    for index, file in enumerate(sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))):
        for node in ast.parse(file.read_text(encoding="utf-8")).body:
            if isinstance(node, ast.FunctionDef) and (docstring := ast.get_docstring(node)):
                request, reply = docstring.splitlines()[0], f"def {node.name}({ast.unparse(node.args)}):"
                if request.endswith(".") and len(reply) <= 40:
                    splits[list(splits)[min(index % 5, 2)]].append((request, reply))
    return Task(_sample_evaluation_splits(splits), "def ")


def _sample_evaluation_splits(splits: dict[str, list[Example]]) -> dict[str, list[Example]]:
    return {
        split: examples if split == "train" else random.Random(0).sample(examples, EVALUATION_EXAMPLE_COUNT)
        for split, examples in splits.items()
    }
