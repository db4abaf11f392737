import shlex


def emit(job):
    lines = []
    for server in job.servers:
        settings = [f"{name}={value}" for name, value in server.env.items()]
        lines.append(f"{server.slug}: {shlex.join(['env', *settings, *server.argv])}\n")
    return {"Procfile": "".join(lines)}
