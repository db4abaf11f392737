"""Emits Kubernetes manifests."""

import re

from sparkserve.catalog import templates
from sparkserve.emit import pods, quoting
from sparkserve.emit.job import Job, Variable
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
        download=("python3", "-c", _DOWNLOAD, pods.HUB_CACHE),
        secret=pods.SECRET,
        health=routes.HEALTH,
        cache_folder=containers.CACHE,
        files_folder=pods.MIDDLEWARE_FOLDER,
    )
    return {"kubernetes.yaml": text}


def _quote_word(text: str) -> str:
    """Quote an argument or a variable's value. In those the kubelet expands $(NAME), and reads $$ as $."""
    is_variable = isinstance(text, Variable)
    return quoting.quote_for_yaml(re.sub(r"\$\{(\w+)\}", r"$(\1)", text) if is_variable else text.replace("$", "$$"))
