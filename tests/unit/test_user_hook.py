"""The command that users have run for each event, and the example that posts to a chat."""

import json
import sys

import pytest

from helpers import ROOT
from helpers.controller_servers import Server
from megatron_sdc import SDCConfig, SDCError
from megatron_sdc.core import user_hook
from megatron_sdc.core.user_hook import UserHook

STOP = {"kind": "incident", "verdict": "hardware", "step": 7, "nodes": ["<!channel>"], "action": "stop"}


def test_events_arrive_in_order_as_text_and_a_lasting_fault_only_once(tmp_path):
    path, said = tmp_path / "$(touch gotcha)", []
    hook = UserHook(["tee", "-a", str(path)], tmp_path, said.append)
    observed = STOP | {"action": "none", "protect_action": "stop", "ranks": [1]}
    for event in (observed, observed | {"step": 8}, observed | {"ranks": [2]}, STOP):
        hook.send(event)
    got = [json.loads(line) for line in path.read_text().splitlines()]
    assert [event.get("ranks") for event in got] == [[1], [2], None]
    assert (got[-1], said) == (STOP | {"dir": str(tmp_path)}, [])


@pytest.mark.parametrize(
    ("command", "message"),
    [
        (["no such program"], "cannot run the hook 'no such program': No such file"),
        (["sh", "-c", r"printf 'first\nbad\033[2J' >&2; exit 4"], r"exit code 4: bad\x1b[2J"),
        (["sh", "-c", "sleep 600 & sleep 600"], "was ended after 1 seconds"),
    ],
)
def test_a_failure_is_only_said(tmp_path, monkeypatch, command, message):
    if "ended" in message:
        monkeypatch.setattr(user_hook, "SECONDS_FOR_A_RUN", 1)
    said = []
    UserHook(command, tmp_path, said.append).send(STOP | {"more than a pipe holds": "x" * 1_000_000})
    assert message in said[0]


@pytest.mark.parametrize(("text", "cause"), [(" ", "names no command"), ("a 'b", "No closing quotation")])
def test_a_bad_command_is_refused_at_once(text, cause):
    with pytest.raises(SDCError, match=f"--sdc-hook.*{cause}"):
        SDCConfig(hook=text)


def test_the_example_posts_to_a_chat(tmp_path, monkeypatch):
    chat, said = Server(), []
    chat.answer = lambda request, body: (chat.calls.append(body["text"]), (200, {}))[1]
    monkeypatch.setenv("CHAT_WEBHOOK_URL", chat.url)
    monkeypatch.setenv("no_proxy", "*")
    hook = UserHook([sys.executable, str(ROOT / "examples" / "chat_hook.py")], tmp_path, said.append)
    hook.send(STOP)
    hook.send({"kind": "waiting", "text": "no restart"})
    chat.close()
    assert said == []
    assert chat.calls == [
        f"Training in {tmp_path} had a hardware incident at step 7 on &lt;!channel&gt;. Action: stop.",
        f"Training in {tmp_path} is waiting for a person: no restart",
    ]
