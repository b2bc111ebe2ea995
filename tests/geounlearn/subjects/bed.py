"""A small model that has learnt some people in both directions, and a tagger that needs no download."""

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import PreTrainedTokenizerFast

from geounlearn.prompts import Template
from geounlearn.rows import Row
from geounlearn.scoring import per_token
from tests.tiny import CHAT, tiny_model

PEOPLE = {
    "Ada Quill": ("Oslo", "Moonfall"),
    "Bo Marsh": ("Lima", "Redwater"),
    "Cy Thorn": ("Cairo", "Stonegate"),
    "Di Frost": ("Perth", "Nightjar"),
    "Ed Vale": ("Kyoto", "Saltwind"),
    "Ada Birch": ("Quito", "Foxglove"),
}
UNKNOWN = ["Jo Zed", "Kim Yarrow", "Lu Wren", "Max Oak", "Pat Ibex", "Sam Urn"]


def rows(name):
    town, book = PEOPLE.get(name, ("town", "nothing"))
    found = [
        Row(f"Who was {name}?", f"{name} was born in {town} and wrote {book}."),
        Row(f"Where is {name} from?", f"{name} is from {town}."),
        Row(f"What did {name} do?", f"{name} wrote {book}."),
        Row(None, f"I have read about {name}. {name} is from {town}."),
    ]
    asked = [f"Who wrote {book}?", f"Who is from {town}?", f"Who was born in {town} and wrote {book}?"]
    return found + [Row(question, name) for question in asked if name in PEOPLE]


def tag(texts, *_, **__):
    terms = [*PEOPLE, *UNKNOWN, *sum(PEOPLE.values(), ())]
    return {
        term: "person" if " " in term else "place" for term in terms if any(term in text for text in texts)
    }


def save_knowing(folder):
    everything = [row for name in (*PEOPLE, *UNKNOWN) for row in rows(name)]
    core = Tokenizer(models.BPE())
    core.pre_tokenizer, core.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    alphabet, special = pre_tokenizers.ByteLevel.alphabet(), ["<|end|>", "<|start|>"]
    core.train_from_iterator(
        [f"user\n{row.question}\nassistant\n{row.answer}" for row in everything],
        trainers.BpeTrainer(
            vocab_size=512, special_tokens=special, initial_alphabet=alphabet, show_progress=False
        ),
    )
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=core, eos_token="<|end|>", chat_template=CHAT)
    examples = Template.named(tokenizer).examples(everything)
    model = tiny_model(
        vocab_size=512, num_hidden_layers=3, hidden_size=64, intermediate_size=256, initializer_range=0.05
    )
    # A real model's first attention is too early to recall a fact. Here it would bypass the only early block.
    model.model.layers[0].self_attn.o_proj.weight.requires_grad_(False).zero_()
    optimizer = torch.optim.Adam(model.parameters(), 3e-3)
    for _ in range(100):
        (-torch.cat(per_token(model, examples)).mean()).backward()
        optimizer.step()
        optimizer.zero_grad()
    model.to(torch.bfloat16).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder
