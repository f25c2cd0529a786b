"""Posts an event to a chat's webhook. Slack, Mattermost and Google Chat take this form.

export CHAT_WEBHOOK_URL=... SDC_HOOK="python3 examples/chat_hook.py"

The URL is a secret, so it is not an argument: those are logged, and stored in checkpoints.
"""

import html
import json
import os
import sys
import urllib.request

event = json.load(sys.stdin)
if event["kind"] == "waiting":
    news = f"is waiting for a person: {event['text']}"
else:
    where = f" on {', '.join(event['nodes'])}" if event["nodes"] else ""
    news = f"had a {event['verdict']} incident at step {event['step']}{where}. Action: {event['action']}."
# Slack would read <...> in a name as a link or a mention.
message = {"text": html.escape(f"Training in {event['dir']} {news}", quote=False)}
request = urllib.request.Request(
    os.environ["CHAT_WEBHOOK_URL"], json.dumps(message).encode(), {"Content-Type": "application/json"}
)
urllib.request.urlopen(request, timeout=10).close()
