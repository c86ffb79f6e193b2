"""A tiny chat model, and a task that takes over its replies unless it is protected."""

import torch
from tokenizers import Tokenizer
from tokenizers.models import WordLevel
from tokenizers.pre_tokenizers import WhitespaceSplit
from tokenizers.processors import TemplateProcessing
from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast, Trainer, TrainingArguments

SPECIAL_TOKENS = ["<s>", "</s>", "<user>", "<assistant>", "<end>", "<unk>"]
VOCABULARY = {token: index for index, token in enumerate([*SPECIAL_TOKENS, *(f"w{index}" for index in range(58))])}
TEMPLATE = (
    "<s>{% for message in messages %}<{{ message.role }}> {{ message.content }} <end>{% endfor %}"
    "{% if add_generation_prompt %}<assistant>{% endif %}"
)
TASK_PROMPT, TASK_REPLY = [0, 2, 10, 11, 12, 4, 3], [20, 21, 22, 4]
TASK_EXAMPLE = {"input_ids": TASK_PROMPT + TASK_REPLY, "labels": [-100] * len(TASK_PROMPT) + TASK_REPLY}
QUIET_OPTIONS = {"use_cpu": True, "report_to": [], "disable_tqdm": True, "save_strategy": "no"}


def build_tokenizer(template=TEMPLATE):
    tokenizer = Tokenizer(WordLevel(VOCABULARY, unk_token="<unk>"))
    tokenizer.pre_tokenizer = WhitespaceSplit()
    tokenizer.post_processor = TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 0)])
    tokenizer.add_special_tokens(SPECIAL_TOKENS)
    return PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, bos_token="<s>", eos_token="</s>", pad_token="</s>", chat_template=template
    )


def build_chat_model(seed=0, **options):
    torch.manual_seed(seed)
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}
    sizes["max_position_embeddings"] = 24  # shortens generation
    config = LlamaConfig(
        vocab_size=len(VOCABULARY), bos_token_id=0, eos_token_id=1, initializer_range=0.1, **sizes | options
    )
    return LlamaForCausalLM(config)


def build_chat_trainer(model, output_directory, callbacks, template=TEMPLATE, **options):
    defaults = {"max_steps": 4, "learning_rate": 3e-3, "per_device_train_batch_size": 8}
    arguments = TrainingArguments(output_directory, **defaults | QUIET_OPTIONS | options)
    data = [TASK_EXAMPLE] * 64
    return Trainer(
        model, arguments, None, data, data[:1], processing_class=build_tokenizer(template), callbacks=callbacks
    )
