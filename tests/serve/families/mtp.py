"""A reference for the MTP head. transformers has none, so it is put together from its layers."""

import copy
from unittest import mock

import torch
import transformers

from callwright.model.mtp_draft import DRAFT_LENGTH
from callwright.sampling import SamplingParams
from callwright.serve.engine import Request
from callwright.serve.engine.sequence import SequenceState
from tests.checkpoints import TOKENIZER_SIZE, edit_tensors, random_tokens, reference_model
from tests.serve.families.checks import largest_gap
from tests.serve.speculation import tokens_of


class ReferenceHead(torch.nn.Module):
    def __init__(self, model):
        super().__init__()
        config = copy.deepcopy(model.config.text_config)
        config.num_hidden_layers, config.layer_types = 1, ["full_attention"]
        self.body = transformers.AutoModel.from_config(config, dtype=torch.float32)
        self.pre_fc_norm_embedding = copy.deepcopy(self.body.norm)
        self.pre_fc_norm_hidden = copy.deepcopy(self.body.norm)
        self.fc = torch.nn.Linear(2 * config.hidden_size, config.hidden_size, bias=False)
        for parameter in self.requires_grad_(False).parameters():
            parameter.normal_(0, 0.3 if parameter.ndim == 1 else 0.15)

    def tensors(self):
        named = self.state_dict().items()
        return {f"mtp.{k.removeprefix('body.')}": v for k, v in named if "embed_tokens" not in k}

    @torch.no_grad()
    def draft(self, model, tokens, count):
        text, following = model.model.language_model, list(tokens[1:])
        hidden = text(torch.tensor([tokens[:-1]])).last_hidden_state
        for _ in range(count):
            embedded = self.pre_fc_norm_embedding(text.embed_tokens(torch.tensor([following])))
            merged = self.fc(torch.cat([embedded, self.pre_fc_norm_hidden(hidden)], -1))
            last = self.body(inputs_embeds=merged).last_hidden_state[:, -1:]
            hidden = torch.cat([hidden, last], 1)
            following.append(int(model.lm_head(last).argmax()))
        return following[-count:]


def add_head(folder):
    """Returns the references for the model and for its new head."""
    head = ReferenceHead(model := reference_model(folder))
    edit_tensors(folder, lambda tensors: tensors.update(head.tensors()))
    return model, head


def check_drafts(engine, model, head, *, async_scheduling=False):
    """Replies are scripted to accept most draft tokens, and each draft is held to the reference."""

    def agreeable(prompt):
        tokens = list(prompt)
        for place in range(24):
            tokens.append((head.draft(model, tokens, 1)[0] + (place % 5 == 0)) % TOKENIZER_SIZE)
        sampling = SamplingParams(processors={"script": {"tokens": tokens[len(prompt) :]}})
        return Request(prompt, sampling=sampling, max_tokens=24, ignore_eos=True, top_logprobs=5)

    def drafted(seq, original=SequenceState.take_mtp_drafts):
        if seq.mtp_drafts:
            drafts.append((list(seq.tokens), seq.mtp_drafts))
        return original(seq)

    long, drafts = random_tokens(100, 1), []
    rounds = [[agreeable(long), agreeable(random_tokens(5, 2))], [agreeable([*long, 8, 9])]]
    accepted = engine.speculation.accepted
    with (
        mock.patch.object(engine.speculation, "allows", return_value=True),
        mock.patch.object(SequenceState, "take_mtp_drafts", drafted),
        mock.patch.object(engine._loop, "async_scheduling", async_scheduling),
    ):
        pairs = [pair for one in rounds for pair in zip(one, engine.generate(one), strict=True)]
    assert pairs[-1][1].cached_tokens == 96
    for asked, output in pairs:
        assert tokens_of(output) == asked.sampling.processors["script"]["tokens"]
        assert largest_gap(model, asked, output) < 1e-3
    assert engine.speculation.drafted > engine.speculation.accepted > accepted + 15
    assert len(drafts) > 30
    for tokens, draft in drafts:
        on_its_page = min(DRAFT_LENGTH, 1 + -len(tokens) % engine.limits.page_size)
        assert draft[:on_its_page] == head.draft(model, tokens, on_its_page)
