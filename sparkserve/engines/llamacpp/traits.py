"""What llama.cpp calls things, and what its log says about a start."""

from sparkserve.core.traits import Abilities, FlagNames, KeyChecks, KvType, LogMarks, TaskNames, Traits, VariableNames
from sparkserve.engines import routes

VARIABLE_PREFIX = "LLAMA_ARG_"
TRAITS = Traits(
    flags=FlagNames(
        model=("--model", "--hf-repo", "--hf-file", "--model-url", "--docker-repo", "--models-dir", "--models-preset"),
        revision="",
        served_name="--alias",
        host="--host",
        port="--port",
        api_key="--api-key",
        config_file="",
        certificate="--ssl-cert-file",
        rank="",
        socket="--host",  # given a path that ends in .sock
        origins="--cors-origins",
        reuse_port="--reuse-port",
        takes_file=r"(?<!--hf|-log)-file$|^--(mmproj|(lora|control-vector)(-scaled)?|lookup-cache-static|media-path)$",
    ),
    abilities=Abilities(
        cluster=False,
        builds_kernels=False,
        exact_sizes=True,
        waits_for_pool=False,
        needs_tool_parser=False,
        stores_responses=False,
        scores_prompts=False,
        stays_connected=False,
    ),
    tasks=TaskNames(
        served={"generate": routes.WRITING, "embed": (routes.EMBEDDINGS,), "rerank": (routes.RERANK, "/rerank")}
    ),
    variables=VariableNames(flag_prefix=VARIABLE_PREFIX),
    log=LogMarks(
        starting=("system_info: n_threads", "llama_server: initializing ..."),
        ready=("server is listening on", ": listening on http", ": listening on unix"),
        stopping=("cleaning up before exit",),
        profiling_phases=(),
    ),
    default_port="8080",
    open_routes="the list of models",
    keys=KeyChecks(separator=","),
    small_kv=KvType("q8_0", "Q8_0"),
    stretching="after --, with --override-kv {architecture}.context_length=int:{context}",
)
PHASES = (
    (r"system_info: |loading model", "loading weights"),
    (r"warming up the model", "warming up"),
    (r"initializing(?: slots)?, n_slots", "starting the API server"),
)
FIGURES = {
    "context": r"new slot, n_ctx = (\d+)|n_ctx_slot = (\d+)",
    "sequences": r"n_slots = (\d+)",
}
