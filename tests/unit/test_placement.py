"""Which nodes train, and with which ranks."""

import random

import pytest

from helpers.slurm_jobs import write_program
from megatron_sdc import SDCError
from megatron_sdc.ops.supervisor.allocation import read_domains
from megatron_sdc.ops.supervisor.placement import place


def placed(previous, usable, count, segment):
    """Each letter is a domain."""
    nodes = usable.split()
    domains = {node: node[0] for node in (*nodes, *previous.split())}
    return " ".join(place(previous.split(), nodes, count, segment, domains))


def test_a_spare_of_the_same_domain_takes_the_bad_nodes_ranks():
    assert placed("", "a1 a2 a3 b1 b2 b3", 4, 2) == "a1 a2 b1 b2"
    assert placed("a1 a2 b1 b2", "a1 a2 a3 b2 b3", 4, 2) == "a1 a2 b3 b2"


def test_without_one_a_whole_segment_moves_or_nothing_fits():
    assert placed("a1 a2 b1 b2", "a2 b1 b2 c1 c2", 4, 2) == "c1 c2 b1 b2"
    assert placed("a1 a2 b1 b2", "a2 b1 b2 b3", 4, 2) == ""


def test_segments_stay_whole_and_in_place_whichever_nodes_fail():
    draw = random.Random(0)
    for _ in range(300):
        segment, segments = draw.randint(1, 3), draw.randint(1, 4)
        domains = {f"n{number}": draw.choice("abc") for number in range(16)}
        usable, before = list(domains), []
        while nodes := place(before, usable, segment * segments, segment, domains):
            assert len(set(nodes)) == segment * segments and set(nodes) <= set(usable)
            for start in range(0, len(nodes), segment):
                old, new = before[start : start + segment], nodes[start : start + segment]
                assert len({domains[node] for node in new}) == 1
                assert old == new or not (old and set(old) <= set(usable))
            before = nodes
            usable.remove(draw.choice(nodes))
        assert sum([*map(domains.get, usable)].count(domain) // segment for domain in "abc") < segments


@pytest.mark.parametrize(
    "topology",
    [
        "BlockName=a BlockIndex=0 Nodes=n1,n2 BlockSize=2\nBlockName=b BlockIndex=1 Nodes=n3 BlockSize=2",
        "SwitchName=a Level=0 LinkSpeed=1 Nodes=n1,n2\nSwitchName=b Level=0 LinkSpeed=1 Nodes=n3\n"
        "SwitchName=top Level=1 LinkSpeed=1 Nodes=n1,n2,n3 Switches=a,b",
        "",
    ],
)
def test_domains_are_slurms_blocks_or_leaves(tmp_path, monkeypatch, topology):
    write_program(tmp_path / "scontrol", f'[[ $2 == topology ]] && echo "{topology}" || echo "${{3//,/ }}"')
    monkeypatch.setenv("PATH", str(tmp_path))
    if not topology:
        with pytest.raises(SDCError, match="lists no blocks"):
            read_domains()
        return
    domains = read_domains()
    assert domains["n1"] == domains["n2"] != domains["n3"]
