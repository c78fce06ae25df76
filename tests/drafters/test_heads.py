"""A head that is wired wrongly still gives right answers, so these look at the head itself."""

import pytest
import torch
import torch.nn.functional as F

from tests import tiny
from tests.drafters.drafting import CPU, draft_at_will, stats_of
from tests.drafters.heads import TAPS, Head, MtpHead, residuals
from tokenjet.drafters.base import Drafts
from tokenjet.sampling.sampler import Sampler

FORCED = dict(rejection_sample_method="synthetic", synthetic_acceptance_rates=[0.8, 0.5, 0.3])


def guesses_of(model, config, monkeypatch):
    """The tokens, earlier drafts and logits of each draft.

    They follow chunked prompts, steps without drafts, and every number of accepted ones.
    """
    places, guesses, take, guess = [], [], Drafts.take, Sampler.guess

    def taking(drafts, view, column):
        taken, starts = take(drafts, view, column), drafts.ends - drafts.token_ids.shape[1]
        for i in (drafts.counts > column + 1).nonzero()[:, 0].tolist():
            earlier = drafts.token_ids[i, 1 : column + 1].tolist()
            places.append((int(drafts.rows[i]), int(starts[i]), earlier))
        return taken

    def guessing(sampler, logits, rows, *rest):
        guesses.extend(logits[rows >= 0])
        guess(sampler, logits, rows, *rest)

    draft_at_will(monkeypatch)
    monkeypatch.setattr(Drafts, "take", taking)
    monkeypatch.setattr(Sampler, "guess", guessing)
    with model.llm(**CPU, max_num_batched_tokens=12, speculative_config=config | FORCED) as llm:
        outputs = tiny.generate(llm, tiny.prompts(1, 27), 24, logprobs=None)
        first, second, third = stats_of(llm).accepted_by_position
    assert first > second > third > 0
    tokens = [output.prompt_token_ids + output.outputs[0].token_ids for output in outputs]
    return [
        (tokens[row][: start + 1], earlier, logits)
        for (row, start, earlier), logits in zip(places, guesses, strict=True)
    ]


@pytest.mark.parametrize("layout", ["original", "speculators", "3.1"])
def test_eagle3_has_the_logits_of_the_reference(tmp_path, monkeypatch, layout):
    if layout == "3.1":
        model, taps, head = tiny.plain(tmp_path / "model"), TAPS, Head(newer=True)
        config = head.save(tmp_path / "head", fc_norm=True, norm_output=True)
    elif layout == "speculators":
        model, taps = tiny.plain(tmp_path / "model"), TAPS
        head = Head(own_embeddings=True, norm_first=True)
        config = head.save(tmp_path / "head", speculators=True)
    else:
        model, taps = tiny.plain(tmp_path / "model", num_hidden_layers=8), (2, 4, 5)
        head = Head(vocab=100)
        config = head.save(tmp_path / "head", taps=None)
    for tokens, earlier, logits in guesses_of(model, config, monkeypatch):
        expected = head.draft_logits(model.oracle, tokens, earlier, taps)
        torch.testing.assert_close(logits, expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("family", ["qwen3_5_text", "qwen3_next", "glm4_moe", "glm4_moe_lite"])
def test_mtp_has_the_logits_of_the_reference(tmp_path, monkeypatch, family):
    model = tiny.plain(tmp_path / "model", family)
    head = MtpHead(model, tmp_path / "layer")
    for tokens, earlier, logits in guesses_of(model, dict(method="mtp"), monkeypatch)[::4]:
        expected = head.draft_logits(model.oracle, tokens, earlier)
        torch.testing.assert_close(logits, expected, atol=1e-3, rtol=0)


def test_a_head_fitted_to_its_target_has_more_drafts_accepted(tmp_path, monkeypatch):
    def acceptance(name):
        config = head.save(tmp_path / name, taps=taps) | dict(num_speculative_tokens=1)
        with model.llm(**CPU, speculative_config=config) as llm:
            tiny.generate(llm, tiny.prompts(*[4] * 16, seed=1), 12, logprobs=None)
            return stats_of(llm).accepted_by_position[0] / stats_of(llm).num_draft_tokens

    draft_at_will(monkeypatch, stops=0)
    model, head, taps = tiny.plain(tmp_path / "model", num_hidden_layers=1), Head(), (0, 0, 0)
    before, target = acceptance("random"), model.oracle.requires_grad_(False)
    optimizer = torch.optim.Adam(head.parameters(), 1e-2)
    for _ in range(120):
        ids = torch.randint(tiny.VOCAB, (24, 16))
        features = head.fc(residuals(target, ids[:, :-1], taps))
        logits, _ = head(features, ids[:, 1:], target.get_input_embeddings())
        wanted = (2 * target(ids).logits[:, 1:]).softmax(-1)
        optimizer.zero_grad()
        F.cross_entropy(logits.flatten(0, 1), wanted.flatten(0, 1)).backward()
        optimizer.step()
    after = acceptance("fitted")
    assert before < 0.05 and after > 0.2, (before, after)
