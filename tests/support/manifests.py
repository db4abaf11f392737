"""Reads Kubernetes objects as the kubelet would."""

import re

import yaml


def load(text, *kinds):
    return [each for each in yaml.safe_load_all(text) if not kinds or each["kind"] in kinds]


def list_pods(text):
    return [each["spec"]["template"]["spec"] for each in load(text, "Deployment", "StatefulSet")]


def resolve(container, secret, address="10.0.0.7"):
    """A container's command and variables. A KeyError stands for a pod that is not started."""
    env = {}

    def expand(text):
        return re.sub(r"\$\$|\$\(([^)]*)\)", lambda m: "$" if m[0] == "$$" else env.get(m[1], m[0]), text)

    for each in container["env"]:
        reference = each.get("valueFrom", {}).get("secretKeyRef")
        if "valueFrom" not in each:
            env[each["name"]] = expand(each.get("value", ""))
        elif not reference:
            env[each["name"]] = address
        elif reference["key"] in secret or not reference["optional"]:
            env[each["name"]] = secret[reference["key"]]
    return [expand(word) for word in (*container.get("command", ()), *container["args"])], env
