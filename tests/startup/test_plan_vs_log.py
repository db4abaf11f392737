import pytest

from sparkserve.resolve import plans
from sparkserve.runtime.log_reader import LogReader
from sparkserve.startup import plan_vs_log
from support.projects import make_options


@pytest.mark.parametrize("hardware", ["rtx-5090", "dgx-spark"])
@pytest.mark.parametrize(("kernel", "codes"), [("FLASHINFER", []), ("FLASH_ATTN", ["kernel-fallback"])])
def test_a_kernel_that_a_rules_reason_mentions_is_not_thereby_expected(model, tmp_path, hardware, kernel, codes):
    options = make_options(hardware=hardware, engine="vllm", args=("--kv-cache-dtype", "fp8"))
    plan = plans.plan_model(str(model("dense-8b")), options).plan
    assert any("FlashAttention has no FP8 KV" in decision.why for decision in plan.decisions)
    path = tmp_path / "engine.log"
    path.write_text(f"Using {kernel} attention backend out of potential backends\n")
    log = LogReader(path, plan.facts.engine)
    log.catch_up()
    assert [finding.code for finding in plan_vs_log.compare_with_log(plan, log, None)] == codes
