"""The stand-ins for Transformer Engine's modules compute what Megatron's own do on a single rank."""

import re

import pytest

pytestmark = pytest.mark.slow

# All layouts run in FP32 without dropout, from the same weights. Unlike Adam, SGD shows a gradient's scale.
EXACT = (
    "--hidden-dropout 0 --attention-dropout 0 --use-cpu-initialization --global-batch-size 8 "
    "--optimizer sgd --lr 0.3 --clip-grad 0 --init-method-std 0.1 --calculate-per-token-loss"
)
SEQUENCE = "--tensor-model-parallel-size 2 --sequence-parallel"
CONTEXT = "--context-parallel-size 2"
LLAMA = "--normalization RMSNorm --position-embedding-type rope --group-query-attention --num-query-groups 2"
WINDOW = "--window-size 5,0"
DOCUMENTS = "--dataloader-inter-document-masking"
SCHEDULER = "--use-varlen-dataset --micro-batch-size 1 --max-seqlen-per-dp-cp-rank"
EXPERTS = (
    "--num-experts 4 --moe-token-dispatcher-type alltoall --disable-bias-linear "
    "--moe-router-load-balancing-type none"
)
INTERLEAVED = "--pipeline-model-parallel-size 2 --num-layers 4 --num-layers-per-virtual-pipeline-stage 1"
STEPS = 4


@pytest.fixture
def losses(clean):
    def run(flags, ranks=1):
        job = clean(f"{EXACT} {flags}", steps=STEPS, ranks=ranks)
        values = [float(loss) for loss in re.findall(r"lm loss: (\S+)", job.log)]
        assert len(values) == STEPS
        return values

    return run


def within_rounding(values):
    return pytest.approx(values, rel=2e-6)


@pytest.mark.parametrize(
    ("model", "layout", "ranks"),
    [
        ("", SEQUENCE, 2),
        (EXPERTS, SEQUENCE, 2),
        ("", CONTEXT, 2),
        (f"{LLAMA} {WINDOW}", f"{SEQUENCE} {CONTEXT}", 4),
        (DOCUMENTS, CONTEXT, 2),
        (f"{SCHEDULER} 64", CONTEXT, 2),
    ],
)
def test_slicing_the_sequence_keeps_the_losses(losses, model, layout, ranks):
    assert losses(f"{model} {layout}", ranks) == within_rounding(losses(model))


def test_packed_attention_stays_within_documents(losses):
    masked_by_the_loader = losses("--reset-attention-mask --reset-position-ids")
    assert losses(DOCUMENTS) == within_rounding(masked_by_the_loader)
    assert losses("--reset-position-ids") != within_rounding(masked_by_the_loader)


def test_recomputed_attention_repeats_its_dropout(clean):
    flags = f"--bf16 {INTERLEAVED} {DOCUMENTS}"
    recomputed = clean(f"{flags} --recompute-granularity selective", steps=STEPS, ranks=2)
    recomputed.assert_same_as(clean(flags, steps=STEPS, ranks=2), STEPS)


def test_each_gloo_group_has_one_worker(train, tmp_path):
    script = tmp_path / "groups.py"
    script.write_text(
        "import torch, torch.distributed as dist\n"
        "dist.init_process_group('gloo')\n"
        "print('workers:', dist.new_group()._get_backend(torch.device('cpu')).options._threads)\n"
    )
    assert "workers: 1" in train("", ranks=1, script=script).log


@pytest.mark.parametrize("dtype", ["half", "bfloat16"])
def test_half_precision_matmuls_are_exact_but_for_one_rounding(train, tmp_path, dtype):
    script = tmp_path / "matmuls.py"
    script.write_text(
        "import torch\n"
        "a, b, c = torch.randint(-60, 60, (3, 2, 48, 48), generator=torch.manual_seed(0)).double()\n"
        "def products(a, b, c):\n"
        "    yield from (a[0] @ b[0].t(), a @ b, torch.addmm(c[0, 0], a[0], b[0], beta=2))\n"
        "    yield torch.baddbmm(c * torch.nan, a, b, beta=0, alpha=0.25)\n"
        f"rounded = torch.Tensor.{dtype}\n"
        "pairs = zip(products(*map(rounded, (a, b, c))), products(a, b, c))\n"
        "print([got.itemsize == 2 and got.equal(rounded(exact)) for got, exact in pairs])\n"
    )
    assert str([True] * 4) in train("", ranks=1, script=script).log
