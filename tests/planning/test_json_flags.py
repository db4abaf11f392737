"""`check` holds the values of JSON flags against what the release's source allows."""

import shlex

import pytest


@pytest.fixture
def check(cli, model):
    def run(flags, engine="vllm", version="0.35.0"):
        words = (engine, "serve", model(), *shlex.split(flags))
        return cli("check", "--json", "--hardware", "h100", "--engine-version", version, "--", *words)

    return run


def list_errors(result):
    return [f"{each['message']} {each['fix']}" for each in result.json["findings"] if each["level"] == "error"]


@pytest.mark.parametrize(
    ("flags", "told"),
    [
        ("--compilation-config 3", "needs a JSON object for --compilation-config"),
        ("""-cc '{"level": 3}'""", "no key 'level' in --compilation-config"),
        ("-cc.cudagraph-mode FULL", "Did you mean cudagraph_mode?"),
        ("-cc.cudagraph_mode FULL_DECODE", "Did you mean FULL_DECODE_ONLY?"),
        ("-cc.mode=7", "does not accept 7"),
        ("-cc.custom_ops all", "needs a list"),
        ("""-cc '{"pass_config": {"enable_fusion": true}}'""", "'enable_fusion' in --compilation-config.pass_config"),
        ("-cc.pass_config.fuse_norm_quant maybe", "needs true or false"),
        ("--kv-transfer-config {kv_role:kv_both}", "is not JSON"),
        ("""--kv-transfer-config '{"kv_role": "both"}'""", "--kv-transfer-config.kv_role"),
        ("--kv-transfer-config.kv_port 1.5", "needs a whole number"),
        ("""-sc '{"method": "ngram", "num_speculative_tokens": 2, "lookup_max": 3}'""", "prompt_lookup_max?"),
        ("--allowed-origins '*'", "is not JSON"),
        (f"-cc {'[' * 5000}", "is not JSON"),
    ],
    ids=lambda value: value[:30],
)
def test_a_mistake_is_refused_once(check, flags, told):
    assert [told in error for error in list_errors(check(flags))] == [True]


@pytest.mark.parametrize(
    "flags",
    [
        """-cc '{"mode": 3, "cudagraph_mode": "full_decode_only", "cudagraph_capture_sizes": [1, 2]}'""",
        "-cc.mode=none -cc.custom_ops+ +rms_norm,-silu -cc.pass_config.fuse_norm_quant True",
        """--kv-transfer-config '{"kv_port": "14579", "kv_connector_extra_config": {"cpu_bytes_to_use": 80m}}'""",
        """--kv-transfer-config '{"kv_port": $PORT}'""",
        """-sc '{"method": "ngram", "num_speculative_tokens": 2, "prompt-lookup-max": 3, "revision": null}'""",
        "--attention-config.backend auto --limit-mm-per-prompt.image 0 --mm-processor-kwargs None",
    ],
)
def test_what_the_engine_takes_is_not_refused(check, flags):
    assert list_errors(check(flags)) == []


def test_the_old_form_of_limits_is_corrected(check):
    assert check("--limit-mm-per-prompt image=3,video=0").flags["--limit-mm-per-prompt"] == '{"image":3,"video":0}'


def test_sglang_needs_json_too(check):
    assert ["is not JSON" in error for error in list_errors(check("--mm-process-config a=b", "sglang", "1.0.1"))] == [
        True
    ]


def test_a_release_with_no_table_only_gets_a_warning(check):
    result = check("-cc.later_key 1", version="0.99.0")
    assert (result.code, "bad-value" in result.codes) == (0, True)


def test_a_wrong_value_is_not_shown_since_it_may_be_secret(check):
    assert "hunter2" not in list_errors(check("--kv-transfer-config.kv_port hunter2"))[0]
