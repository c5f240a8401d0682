"""Where secrets come from, and where they must never go."""

import json
from pathlib import Path

import httpx
import pytest

from tests.support.http_client import web_client
from tests.support.processes import PATIENCE_S, Process, Server, eventually, run

SECRET = "s3cr3t"


def test_secrets_from_files_work_and_show_nowhere(dummy, ours, tmp_path):
    def saved(name, text):
        (tmp_path / name).write_text(text, encoding="utf-8-sig", newline="\r\n")
        return [f"--{name}-file", tmp_path / name]

    api = saved("api-key", f"{SECRET}-one\n\n{SECRET}-two\n")
    admin = saved("admin-key", f"{SECRET}-admin\n")
    token = saved("cluster-token", f"{SECRET}-token")
    debug = ["--log-level", "debug"]
    flags = [*api, *admin, *token, *ours.flags("coordinator"), *debug]
    beaten = {"ANYSHARD_API_KEY": f"{SECRET}-env", "ANYSHARD_ADMIN_KEY": f"{SECRET}-env"}
    with Server(*dummy, *flags, env=beaten) as server:
        reach = ["--coordinator", server.ready().grpc_address, "--tls-ca", ours.pem, *debug]
        said = []

        def pids(*flags, env=None):
            result = run("status", *reach, "--json", *flags, env=env)
            said.append(result.stdout + result.stderr)
            return [worker["pid"] for worker in json.loads(result.stdout)["workers"]]

        [own] = pids(env={"ANYSHARD_ADMIN_KEY": f"{SECRET}-admin\n"})
        said += [Path(f"/proc/{own}/{part}").read_text() for part in ["cmdline", "environ"]]

        with httpx.Client(verify=ours.context(), timeout=PATIENCE_S, trust_env=False) as web:
            for key, expected in [("one", 200), ("two", 200), ("env", 401), ("token", 401)]:
                reply = web.post(
                    f"{server.url}/v1/completions",
                    json={"prompt": "a", "max_tokens": 2},
                    headers={"Authorization": f"Bearer {SECRET}-{key}"},
                )
                assert reply.status_code == expected
                said.append(reply.text)
            said.append(web.get(f"{server.url}/metrics").text)

        said.append(run("status", *reach, status=1, env=beaten).stderr)
        said.append(run("worker", *reach, "--cluster-token", f"{SECRET}-wrong", status=1).stderr)
        with Process("worker", *reach, *token) as worker:
            eventually(lambda: worker.pid in pids(*admin))
    key_lines = (ours.folder / "coordinator.key").read_text().splitlines()[1:-1]
    for text in [server.log, worker.log, *said]:
        assert not any(secret in text for secret in [SECRET, *key_lines])


def test_comments_are_no_secrets(dummy, tmp_path):
    comments = ["# production", "#sk-old", "  # indented", "// staging", "; spare", "# für Tests"]
    keys = ["sk-1", "sk-2", "sk#3", "/base64+"]
    lines = [*comments, "sk-1  # note", "sk-2\t#note", *keys[2:]]
    (tmp_path / "keys").write_text("\n".join(lines), encoding="utf-8")
    (tmp_path / "admin").write_text("# Ask the operators.\nadmin # since May\n")
    flags = ["--api-key-file", tmp_path / "keys", "--admin-key-file", tmp_path / "admin"]
    with Server(*dummy, *flags) as server, web_client(server) as web:

        def is_admitted(key):
            headers = {"Authorization": f"Bearer {key}".encode()}
            return web.get("/v1/cluster", headers=headers).status_code == 200

        tried = [*comments, "sk-old", "sk-1  # note", "sk", *keys, "admin"]
        assert list(filter(is_admitted, tried)) == [*keys, "admin"]


HEADINGS = ["[prod]", "production:", "---"]


@pytest.mark.parametrize("name", ["api-key", "admin-key", "cluster-token"])
def test_unusable_secrets_are_refused_and_not_quoted(name, tmp_path):
    def error(*flags, env=None):
        text = run("serve", "absent", *flags, status=2, env=env).stderr
        assert SECRET not in text
        return text

    file = tmp_path / "secret"
    assert f"cannot read {file}" in error(f"--{name}-file", file)
    for content, message in [
        (b"", "the file is empty"),
        (b"\xef\xbb\xbf \r\n", "the file is empty"),
        (f"# {SECRET}\n".encode(), "the file is empty, or has only comments"),
        (SECRET.encode("utf-16-le"), "a secret is one line"),
        *[
            (f"\n{line}\n".encode(), "line 2 may be a note")
            for line in [f";{SECRET}", f"//{SECRET}", f"{SECRET}# a", f"{SECRET} alice", *HEADINGS]
        ],
        (SECRET.encode() * 1000, "a secret is one line of at most 4096"),
    ] + (name != "api-key") * [(f"{SECRET}\n{SECRET}".encode(), "it has more than one line")]:
        file.write_bytes(content)
        assert f"--{name}-file {file}: {message}" in error(f"--{name}-file", file)
    file.write_text(SECRET, encoding="utf-16")
    assert f"{file} is UTF-16: save it as UTF-8" in error(f"--{name}-file", file)
    file.write_text(SECRET)
    assert "excludes" in error(f"--{name}", SECRET, f"--{name}-file", file)
    assert "must not be empty" in error(f"--{name}", "")
    assert "printable ASCII" in error(f"--{name}", f"{SECRET}\N{EM DASH}")
    assert "has a comment in it" in error(f"--{name}", f"{SECRET}  # note")
    variable = "ANYSHARD_" + name.upper().replace("-", "_")
    assert variable in error(env={variable: f"{SECRET}\n{SECRET}"})


def test_a_secret_for_another_command_is_not_quoted():
    for arguments in [
        ["status", "--cluster-token", SECRET],
        ["worker", "--coordinator", "127.0.0.1:1", f"--api_key={SECRET}"],
        ["generate", "absent", "--prompt", "a", "--api-key", SECRET],
        ["serve", "absent", "--admin-keys", SECRET],
        ["serve", "absent", "--hf-token", SECRET],
    ]:
        assert SECRET not in run(*arguments, status=2).stderr


@pytest.mark.parametrize("command", ["serve", "worker", "chat", "status"])
def test_help_names_the_variables_and_not_their_values(command):
    env = {f"ANYSHARD_{name}": SECRET for name in ["API_KEY", "ADMIN_KEY", "CLUSTER_TOKEN"]}
    text = run(command, "--help", env=env).stdout
    assert "$ANYSHARD_" in text
    assert SECRET not in text


def test_one_secret_for_two_roles_is_warned_of(dummy):
    flags = ["--workers", 1, "--api-key", SECRET, "--admin-key", SECRET, "--cluster-token", "t"]
    with Server(*dummy, *flags, command="coordinator") as server:
        server.await_log("are not all different")
