"""A model that says what a test tells it to, and tools for it to call."""

import copy

import torch
from support import loaded

ROOM = 150  # the `gen_length` of every answer


def tool(name, **properties):
    parameters = {"type": "object", "properties": properties, "required": list(properties)}
    return {"type": "function", "function": {"name": name, "parameters": parameters}}


WEATHER = tool("weather", city={"type": "string"}, days={"type": "integer", "minimum": 1, "maximum": 7})
LIGHT = tool("light", on={"type": "boolean"})
TOOLS = [WEATHER, LIGHT]
CALL = '<tool_call>\n{"name": "light", "arguments": {"on": true}}\n</tool_call>'


def user(content):
    return [{"role": "user", "content": content}]


def tokenizer_with(*special, template=None):
    tokenizer = copy.deepcopy(loaded("llada-tiny")[1])
    tokenizer.add_tokens(list(special), special_tokens=True)
    tokenizer.chat_template = template or tokenizer.chat_template
    return tokenizer


class Parrot:
    """Its last `ROOM` positions spell `words` and then end tokens, the leftmost surest."""

    device = torch.device("cpu")

    def __init__(self, tokenizer, words=""):
        self.tokenizer, self.words, self.vocab_size = tokenizer, words, len(tokenizer)
        self.mask_token_id, self.eos_token_id = tokenizer.mask_token_id, tokenizer.eos_token_id

    def __call__(self, ids):
        answer = self.tokenizer(self.words, add_special_tokens=False)["input_ids"]
        assert len(answer) < ROOM
        answer += [self.eos_token_id] * (ROOM - len(answer))
        logits = torch.zeros(ids.shape[1], self.vocab_size)
        logits[range(-ROOM, 0), answer] = torch.linspace(14, 10, ROOM)
        return logits.expand(len(ids), -1, -1)
