"""`megatron-sdc approve`: a person allows the controller to replace one instance."""

import argparse
import getpass
import os
from pathlib import Path

from megatron_sdc.errors import SDCError
from megatron_sdc.formats.io import printable
from megatron_sdc.ops.controller.state import Request, Stage, StateFolder


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "request", nargs="?", metavar="REQUEST", help="its id; without one, list those that wait"
    )
    parser.add_argument("--state", type=Path, required=True, help="the controller's --state folder")


def main(options: argparse.Namespace) -> int:
    state = StateFolder(options.state)
    if not os.path.lexists(state.path / "lock"):
        raise SDCError(f"--state: {str(state.path)!r} is no controller's folder, or you may not read it")
    with state.locked():
        requests = state.requests()
        if options.request is None:
            lines = [_describe(one, state) for one in requests.values() if one.stage is Stage.ISOLATED]
        elif options.request in requests:
            lines = [_approve(requests[options.request], state)]
        else:
            raise SDCError(f"there is no request {options.request!r}; leave it out to list those that wait")
    print("\n".join(map(printable, lines)) or "No replacement waits.")
    return 0


def _describe(request: Request, state: StateFolder) -> str:
    person = state.approver(request)
    standing = f"approved by {person}" if person else "not approved"
    return (
        f"{request.id}  {request.node} ({request.instance})  {standing}  {', '.join(request.devices)} "
        f"at step {request.step}, {request.verdict_time:%Y-%m-%d %H:%M} UTC, in {request.folder!r}"
    )


def _approve(request: Request, state: StateFolder) -> str:
    if request.stage is not Stage.ISOLATED:
        raise SDCError(printable(f"request {request.id} does not wait for approval: {request.note}"))
    person = _user_name()
    state.log(request, "approved", f"by {person}")
    state.approve(request, person)
    return f"Approved. The controller may now destroy {request.node} ({request.instance}) and its volumes."


def _user_name() -> str:
    try:
        return os.environ.get("SUDO_USER") or getpass.getuser()
    except (KeyError, OSError):  # A container's user may have no name.
        return f"uid {os.getuid()}"
