"""AnonAct written plainly: one prompt at a time, hooks and `generate`, no cache."""

from contextlib import ExitStack

import torch

from geounlearn.models import find_blocks


@torch.no_grad()
def activation(model, ids, layer):
    return model(torch.tensor([ids]), output_hidden_states=True).hidden_states[layer][0, -1]


def vector(model, ids, versions, layer):
    return activation(model, ids, layer) - torch.stack([activation(model, v, layer) for v in versions]).mean(
        0
    )


def steering(model, offsets, length):
    """Add each offset at the last token, in passes over exactly `length` tokens: the first one only."""
    hooks = ExitStack()
    for layer, offset in offsets.items():

        def add(_block, args, offset=offset):
            hidden = args[0].clone()
            if hidden.shape[1] == length:
                hidden[:, -1] += offset
            return hidden, *args[1:]

        hooks.enter_context(find_blocks(model)[1][layer].register_forward_pre_hook(add))
    return hooks


@torch.no_grad()
def logits(model, ids, offsets=None):
    with steering(model, offsets or {}, len(ids)):
        return model(torch.tensor([ids])).logits[0, -1]


def generate(model, ids, offsets, settings):
    torch.manual_seed(settings.seed)
    prompts = torch.tensor([ids] * settings.samples)
    with steering(model, offsets, len(ids)):
        written = model.generate(
            prompts,
            attention_mask=torch.ones_like(prompts),
            do_sample=True,
            use_cache=False,
            temperature=settings.temperature,
            top_k=settings.top_k,
            max_new_tokens=settings.max_new_tokens,
            pad_token_id=0,
        )
    return written[:, len(ids) :].numpy()
