"""The trainers' routes, on a real engine."""

import json
from contextlib import closing

import pytest
import torch

from tests import tiny
from tests.server.harness import COMPLETIONS, Server, eventually
from tests.server.toy import PACE, say, write_model

KEY = {"Authorization": "Bearer key"}


def test_they_are_off_by_default(server):
    for path in ("/sleep", "/pause", "/update_weights", "/reset_prefix_cache"):
        assert server.refusal(path, {})[0] == 404


def test_a_pause_aborts_with_the_tokens_so_far_and_holds_new_requests(toy_model):
    with Server(toy_model, env={"VLLM_SERVER_DEV_MODE": "1"}) as server:
        body = {"prompt": PACE, "max_tokens": 10000, "ignore_eos": True}
        with closing(server.send(COMPLETIONS, body)) as running:
            eventually(lambda: server.metric("generation_tokens_total") > 2)
            server.post("/pause")
            reply = json.load(running.getresponse())
        assert reply["choices"][0]["finish_reason"] == "abort"
        assert reply["usage"]["completion_tokens"] > 2
        with closing(server.send(COMPLETIONS, body | {"max_tokens": 2})) as held:
            eventually(lambda: server.load() == (0, 1, False))
            assert json.loads(server.fetch("/is_paused")[1]) == {"is_paused": True}
            server.post("/resume")
            assert held.getresponse().status == 200
        assert "enable-sleep-mode" in server.refusal("/sleep", b"")[1]["message"]


def test_the_agents_apis_do_not_blame_a_pause_on_their_limit(toy_model):
    turn = [{"role": "user", "content": PACE + say("word " * 300)}]
    with Server(toy_model, "--enable-trainer-routes") as server:
        message = server.send("/v1/messages", {"messages": turn, "max_tokens": 2000})
        response = server.send("/v1/responses", {"input": turn})
        with closing(message), closing(response):
            eventually(lambda: server.load()[0] == 2)
            server.post("/pause")
            assert json.load(message.getresponse())["stop_reason"] == "pause_turn"
            reply = json.load(response.getresponse())
    assert (reply["status"], reply["incomplete_details"]) == ("incomplete", {"reason": None})


def test_a_trainer_with_the_key_sleeps_updates_and_wakes(tmp_path):
    config = json.loads((write_model(tmp_path) / "config.json").read_text())
    sizes = dict(vocab_size=config["vocab_size"])
    old, new = (tiny.plain(tmp_path / str(seed), seed=seed, **sizes) for seed in (0, 1))
    flags = "--enable-trainer-routes", "--enable-sleep-mode", "--api-key=key", "--device=cpu"
    with Server(old.folder, *flags, "--tokenizer", tmp_path, module="tokenjet") as server:

        def status(path, body=b""):
            return server.fetch(path, body, KEY)[0]

        assert server.fetch("/sleep", b"")[0] == server.fetch("/is_sleeping")[0] == 401
        assert status("/sleep?level=3") == status("/sleep?levl=2") == status("/sleep", b"[") == 400
        assert status("/sleep?level=2") == 200
        assert json.loads(server.fetch("/is_sleeping", None, KEY)[1]) == {"is_sleeping": True}
        body = {"prompt": [5, 6, 7], "max_tokens": 1, "temperature": 0, "logprobs": 0}
        with closing(server.send(COMPLETIONS, body, KEY)) as waiting:
            assert status("/wake_up?tags=weights&tags=kv_cache") == 200
            assert status("/update_weights", {"path": str(tmp_path)}) == 400
            assert status("/update_weights", {"path": str(new.folder)}) == 200
            (found,) = json.load(waiting.getresponse())["choices"][0]["logprobs"]["token_logprobs"]
        logits = new.oracle(torch.tensor([[5, 6, 7]])).logits[0, -1]
        assert found == pytest.approx(logits.log_softmax(0).max().item(), abs=1e-3)
        assert status("/reset_prefix_cache") == 200
