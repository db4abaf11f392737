"""Emits Kubernetes manifests."""

import re
from urllib.parse import quote

from sparkserve.catalog import templates
from sparkserve.core.command import Container
from sparkserve.emit import pods, quoting
from sparkserve.emit.job import HubFiles, Job, Variable
from sparkserve.engines import routes
from sparkserve.engines.installed import images
from sparkserve.placement import containers

CONTAINER = "docker"
GUARD = False
PODS = True

# Takes CACHE REPO COMMIT FILE... With a commit, a file that is in the cache costs no request.
_DOWNLOAD = (
    "import sys, huggingface_hub as hub; cache, repo, commit, *names = sys.argv[1:]; "
    "[hub.hf_hub_download(repo, name, revision=commit, cache_dir=cache) for name in names]"
)
# Takes pairs of a path on the Hub and a file. A cut download is resumed, and the token stays out of the process list.
_CURL_DOWNLOAD = (
    'while [ $# -gt 0 ]; do [ -f "$2" ] || { echo "${HF_TOKEN:+Authorization: Bearer $HF_TOKEN}" | '
    'curl -fsSL --retry 5 -C - -H @- --create-dirs -o "$2.part" "${HF_ENDPOINT:-https://huggingface.co}/$1" '
    '&& mv "$2.part" "$2"; } || exit 1; shift 2; done'
)


def emit(job: Job) -> dict[str, str]:
    filters = {
        "quoted": quoting.quote_for_yaml,
        "word": _quote_word,
        "comment": quoting.format_comment,
        "qualified": images.qualify_name,
    }
    commands = {
        server.slug: quoting.lay_out_rows(server.container.command, lambda word: f"{_quote_word(word)},")
        for server in job.servers
        if server.container
    }
    text = templates.render(
        "kubernetes.yaml",
        filters,
        job=job,
        commands=commands,
        build_download=_build_download,
        secret=pods.SECRET,
        health=routes.HEALTH,
        cache_folder=containers.CACHE,
        files_folder=pods.MIDDLEWARE_FOLDER,
    )
    return {"kubernetes.yaml": text}


def _build_download(container: Container, wanted: HubFiles) -> tuple[tuple[str, ...], list[tuple[str, ...]]]:
    """Return the command that puts a repo's files in the pod's cache, and its arguments in rows."""
    if container.has_python:
        rows = [(wanted.repo, wanted.commit), *((name,) for name in wanted.files)]
        return ("python3", "-c", _DOWNLOAD, pods.HUB_CACHE), rows
    source, folder = f"{wanted.repo}/resolve/{wanted.commit}", pods.locate_snapshot(wanted.repo, wanted.commit)
    return ("sh", "-c", _CURL_DOWNLOAD, "sh"), [(quote(f"{source}/{n}"), f"{folder}/{n}") for n in wanted.files]


def _quote_word(text: str) -> str:
    """Quote an argument or a variable's value. In those the kubelet expands $(NAME), and reads $$ as $."""
    is_variable = isinstance(text, Variable)
    return quoting.quote_for_yaml(re.sub(r"\$\{(\w+)\}", r"$(\1)", text) if is_variable else text.replace("$", "$$"))
