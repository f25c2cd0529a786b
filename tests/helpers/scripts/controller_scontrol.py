"""Stands in for scontrol, with the replies' layout of Slurm's own. The cluster is a JSON file."""

import json
import os
import sys
import time


def fail(words, stream=sys.stderr):
    print(words, file=stream)
    sys.exit(1)


def when(seconds):
    return time.strftime(os.environ.get("SLURM_TIME_FORMAT", "%FT%T"), time.localtime(seconds))


def show_node(cluster, name):
    if not (node := cluster["nodes"].get(name)):
        fail(f"Node {name} not found", sys.stdout)
    print(f"NodeName={name} Arch=x86_64 CoresPerSocket=1\n   NodeAddr={node['address']} NodeHostName={name}")
    print(f"   State={node['state']} ThreadsPerCore=1 TmpDisk=0\n   BootTime={when(node['boot'])} ")
    if node["reason"]:
        print(f"   Reason={node['reason']} [root@{when(node['boot'])}]")


def show_job(cluster, job):
    if job not in cluster["jobs"]:
        fail("slurm_load_jobs error: Invalid job id specified")
    for part in cluster["jobs"][job]:
        print(f"JobId={part.get('id', job)} {part.get('head', '')} JobName=gpt")
        print(f"   JobState={part.get('state', 'RUNNING')} Reason=None")
        print(f"   Requeue=1 Restarts={part.get('restarts', 0)} BatchFlag=1")
        print(f"   ResizeTime={when(part['start'])}\n" * part.get("is_resized", False), end="")
        print(f"   StartTime={when(part['start'])} EndTime=Unknown")
        print(
            f"   ReqNodeList=(null) ExcNodeList={part.get('excluded', 'n4')}\n   NodeList={part['nodes']}\n"
        )


def update(cluster, settings):
    if "JobId" in settings:
        cluster["jobs"][settings["JobId"]][0]["excluded"] = settings["ExcNodeList"]
    elif settings["NodeName"] in cluster["denied"]:
        fail("slurm_update error: Invalid user id")
    else:
        node, state, reason = (
            cluster["nodes"][settings["NodeName"]],
            settings["State"],
            settings.get("Reason"),
        )
        node.update(state=f"{node['state'].split('+')[0]}+{state}".removesuffix("+RESUME"), reason=reason)
        cluster["updates"].append([settings["NodeName"], state, reason])
    with open(os.environ["STAND_IN_SLURM"], "w") as file:  # noqa: PTH123
        json.dump(cluster, file)


def main():
    with open(os.environ["STAND_IN_SLURM"]) as file:  # noqa: PTH123
        cluster = json.load(file)
    match sys.argv[1:]:
        case _ if cluster["is_down"]:
            fail("slurm_load_jobs error: Unable to contact slurm controller (connect failure)")
        case ["show", "hostnames", names]:
            print("\n".join(names.split(",")))
        case ["show", "node", name]:
            show_node(cluster, name)
        case ["show", "job", job]:
            show_job(cluster, job)
        case ["update", *settings]:
            update(cluster, dict(setting.split("=", 1) for setting in settings))
        case words:
            fail(f"invalid keyword: {words}")


if __name__ == "__main__":
    main()
