"""What an engine calls things, and what it can do. docs/plugins.md explains how an engine describes itself."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from msgspec import Struct

from sparkserve.core.finding import Level
from sparkserve.core.plan import Plan
from sparkserve.core.quantizing import Quantizer
from sparkserve.core.sleep import SleepMethod


class Abilities(Struct, frozen=True):
    production: bool = True  # otherwise it is a slow demo, chosen only where there is no GPU
    any_device: bool = False  # one install runs on both a CPU and a GPU
    served_name: bool = True  # otherwise its API calls the model by its folder
    cluster: bool = True
    sized_pool: bool = True  # its KV cache can be held to a share of the memory
    builds_kernels: bool = True  # it compiles or downloads code as it starts
    pools_encoders: bool = False  # it keeps a KV pool even for a model that caches nothing
    merges_rope: bool = True  # an override of the RoPE settings keeps those that it does not name
    exact_sizes: bool = False  # it allocates the sizes that `claim` gives it, where others fill an amount of memory
    waits_for_pool: bool = True  # requests wait for room in a full KV pool; otherwise they fail
    needs_tool_parser: bool = True  # otherwise it learns from the chat template how to read a call
    stores_responses: bool = True  # otherwise no switch makes it keep them
    scores_prompts: bool = True  # it gives the log-probabilities of a prompt's own tokens
    stays_connected: bool = True  # otherwise it hangs up after a stream, unannounced


class KvType(Struct, frozen=True):
    """The type of KV cache that a plan falls back to when what was asked for does not fit in 16 bits."""

    name: str = "fp8"
    title: str = "FP8"


@dataclass(frozen=True)
class FlagNames:
    """The flags that sparkserve looks for among the user's, beside those that hold settings."""

    model: tuple[str, ...]
    revision: str
    served_name: str
    host: str
    port: str
    api_key: str
    config_file: str
    certificate: str
    rank: str
    takes_file: str  # a pattern for the flags whose value may be a path
    draft_revision: str = ""  # empty where the draft's own options hold it
    plugins: Mapping[str, str] = field(default_factory=dict)  # by flag, the one that lets it take any value
    loose_suffix: str = ""  # flags that end in it take values in any case, and with either kind of dash
    executor: str = ""  # the one that can hand the workers to Ray
    drain: str = ""  # the one without which a stop aborts the running requests; empty where they are always finished
    socket: str = ""  # makes it listen on a unix socket, in place of its host and port; it may be the host's flag
    origins: str = ""  # limits the web pages that may call it; a release that lacks it must take --host @SOCKET
    reuse_port: str = ""  # a release that lacks it cannot take a port whose last connections are still closing
    other_ports: tuple[str, ...] = ()  # each serves the model on a port even then
    cache_report: str = ""  # makes an answer's usage tell its cached tokens


class VariableNames(Struct, frozen=True):
    prefix: str = ""
    all_declared: bool = False  # so a variable with the prefix that its table lacks does nothing
    longer_context: str = ""  # allows more than the model's own length
    node_address: str = ""
    cache_folders: Mapping[str, str] = {}  # by variable, the default under ~/.cache
    longer_draft: str = ""  # without it, a draft with less context than the model stops the start
    flag_prefix: str = ""  # variables that begin with it stand for flags, so the engine inherits none of them


class LogMarks(Struct, frozen=True):
    """Text that a log holds at the turning points of a server's life."""

    starting: tuple[str, ...] = ()
    ready: tuple[str, ...] = ()
    stopping: tuple[str, ...] = ()
    profiling_phases: tuple[str, ...] | None = None  # in which it sizes its pool by the free memory; None for all


class MetricNames(Struct, frozen=True):
    """The names of the metrics on an engine's Prometheus page."""

    drafts: str = ""
    accepted_tokens: str = ""
    acceptance: str = ""  # a gauge of the tokens that a step yields, where there are no counters
    prefix_hits: str = ""  # a counter of the tokens that were found in the prefix cache
    pool: str = ""  # a gauge of the KV pool's tokens, or a metric whose labels give them
    pool_labels: tuple[tuple[str, ...], ...] = ()  # the first group that is there is multiplied out


class ImageNames(Struct, frozen=True):
    """An engine's official images on Docker Hub, which are tagged with the release."""

    gpu: str = ""
    cpu: str = ""
    entrypoint: tuple[str, ...] = ()


class TaskNames(Struct, frozen=True):
    """Where the engines differ in serving a task."""

    classify_route: str = "/classify"
    token_route: str = "/pooling"  # for a model that scores each token
    served: Mapping[str, tuple[str, ...]] = {}  # by task, all its routes, where the engine lacks some usual ones
    audio_packages: tuple[str, ...] = ()  # what a stock install lacks for transcribing
    audio_readers: tuple[str, ...] = ()  # those of them that no release does without


class AdapterSlots(Struct, frozen=True):
    default_slots: int = 1
    base_takes_slot: bool = False  # requests for the model alone use one up
    request_name: str = "{adapter}"  # what a request gives as its model; {model} is the served name


class KeyChecks(Struct, frozen=True):
    """How an engine checks API keys, and where that falls short."""

    middleware_flag: str = ""  # takes an ASGI middleware, by which sparkserve guards every route
    bypasses: tuple[str, ...] = ()  # flags and variables that start another server, such as one for gRPC
    recorded_before: tuple[int, ...] = ()  # earlier releases write the key's variable to disk
    realtime_open_before: tuple[int, ...] = ()  # earlier releases transcribe over a WebSocket without the key
    admin_flag: str = ""  # takes a second key, which the calls of sleep and wake then need
    admin_variable: str = ""  # where a user may keep that key
    separator: str = ""  # the engine reads a value with it as several keys
    pages_flag: str = ""  # takes a JSON list of the sites whose pages may use it
    open_to_pages_before: tuple[int, ...] = ()  # without that flag, earlier releases let any site
    has_open_cors: bool = False  # it gives starlette's CORS middleware "*", and has no such flag


class RehearsalLimits(Struct, frozen=True):
    """What makes a start on dummy weights differ from the real one, or leave more than compiled code."""

    storing_flags: tuple[str, ...] = ()  # with one, KV or weights go where a real start could find them
    switched_off: tuple[str, ...] = ()  # variables that store a measurement, and are no part of a compile cache's key
    methods_in_headers: tuple[str, ...] = ()  # quantizations whose layers are chosen by the weights' headers
    telling_files: tuple[str, ...] = ()  # patterns of weights whose presence decides how the config is read


@dataclass(frozen=True)
class Traits:
    """An engine's names and abilities, as plain data."""

    flags: FlagNames
    family: str = ""  # rules for the engine of this name apply too
    abilities: Abilities = field(default_factory=Abilities)
    variables: VariableNames = field(default_factory=VariableNames)
    log: LogMarks = field(default_factory=LogMarks)
    metrics: MetricNames = field(default_factory=MetricNames)
    images: ImageNames = field(default_factory=ImageNames)
    default_host: str = ""  # where it listens unless told, if that is not loopback
    default_port: str = ""  # likewise, if that is not sparkserve's own
    open_routes: str = ""  # in words: those that its API key does not guard
    open_routes_level: Level = "note"
    response_store: str = ""  # the flag or variable without which it keeps no responses
    worker_prefix: str = ""  # of its child processes' names
    # Takes a plan and a level: 1 keeps the weights in host memory, 2 drops them. None where that would not be safe.
    find_sleep_method: Callable[[Plan, int], SleepMethod | None] | None = None
    tasks: TaskNames = field(default_factory=TaskNames)
    adapters: AdapterSlots = field(default_factory=AdapterSlots)
    quantizer: Quantizer | None = None
    rehearsal: RehearsalLimits | None = None  # None if it has no dummy weights, or compiles nothing
    keys: KeyChecks = field(default_factory=KeyChecks)
    small_kv: KvType = field(default_factory=KvType)
    stretching: str = "as a config override"  # how to give RoPE scaling; it may name {architecture} and {context}
