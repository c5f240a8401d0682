"""The alerts and dashboards of deploy/, against promtool and a real Prometheus."""

import contextlib
import json
import math
import re
import shutil
import subprocess
from urllib.parse import urlsplit

import httpx
import psutil
import pytest
import yaml
from prometheus_client.parser import text_string_to_metric_families

from tests.deploy.monitoring.cluster import Cluster
from tests.support.processes import PATIENCE_S, ROOT, eventually
from tests.support.tools import tool

PROMETHEUS = ROOT / "deploy" / "prometheus"
GRAFANA = ROOT / "deploy" / "grafana"
MANUAL = (ROOT / "docs" / "monitoring.md").read_text()
DASHBOARDS = [json.loads(path.read_text()) for path in sorted(GRAFANA.glob("dashboards/*.json"))]
RULES = {
    rule["alert"]: rule
    for group in yaml.safe_load((PROMETHEUS / "alerts.yml").read_text())["groups"]
    for rule in group["rules"]
}
MODEL = "org/tiny-1.5"
FLAGS = ["--load-format", "dummy", "--served-model-name", MODEL]
AWKWARD_NAME = 'a "b" \\n {c},é'


def promtool(*arguments, text=None):
    command = [tool("promtool"), *arguments]
    options = {"cwd": PROMETHEUS, "timeout": PATIENCE_S, "encoding": "utf-8"}
    return subprocess.run(command, input=text, capture_output=True, **options)


def dashboard_queries():
    """Those of the panels, with their legends."""
    return [
        (target["expr"], target.get("legendFormat", ""))
        for dashboard in DASHBOARDS
        for panel in dashboard["panels"]
        for target in panel.get("targets", [])
    ]


def expand(query, instance=".*"):
    """Puts in what Grafana would."""
    values = {"model": MODEL, "instance": instance, "__rate_interval": "1m", "__range": "30m"}
    return re.sub(r"\$(\w+)", lambda match: values[match[1]], query)


class Prometheus(contextlib.ExitStack):
    """Runs with the shipped configuration, but quicker, and with these servers as targets."""

    def __init__(self, folder, *servers):
        super().__init__()
        config = yaml.safe_load((PROMETHEUS / "prometheus.yml").read_text())
        config["global"] = {"scrape_interval": "1s", "evaluation_interval": "1s"}
        [job] = config["scrape_configs"]
        job["job_name"] = "any name"
        job["static_configs"] = [{"targets": [urlsplit(server.url).netloc for server in servers]}]
        (folder / "prometheus.yml").write_text(yaml.safe_dump(config))
        shutil.copy(PROMETHEUS / "alerts.yml", folder)
        log = self.enter_context((folder / "log").open("w+"))
        command = [tool("prometheus"), "--config.file=prometheus.yml", "--storage.tsdb.path=data"]
        command.append("--web.listen-address=127.0.0.1:0")
        process = self.enter_context(subprocess.Popen(command, cwd=folder, stderr=log))
        self.callback(process.kill)

        def ports():
            assert process.poll() is None, (folder / "log").read_text()
            sockets = psutil.Process(process.pid).net_connections()
            return [one.laddr.port for one in sockets if one.status == psutil.CONN_LISTEN]

        url = f"http://127.0.0.1:{eventually(ports)[0]}"
        self.web = self.enter_context(
            httpx.Client(base_url=url, timeout=PATIENCE_S, trust_env=False)
        )
        eventually(lambda: self.web.get("/-/ready").is_success, "Prometheus")

    def query(self, expression):
        """The labels and the value of each result that is a number."""
        reply = self.web.post("/api/v1/query", data={"query": expression})
        assert reply.is_success, f"{expression}: {reply.text}"
        results = [
            (one["metric"], float(one["value"][1])) for one in reply.json()["data"]["result"]
        ]
        return [(labels, value) for labels, value in results if math.isfinite(value)]

    def await_data(self, expression):
        return eventually(lambda: self.query(expression), expression)

    def await_labels(self, expression, label, expected):
        """Waits, since a scrape that times out on a busy machine leaves a gap."""

        def probe():
            return sorted(labels[label] for labels, _ in self.query(expression)) == sorted(expected)

        eventually(probe, f"{label} {expected} in {expression}")


@pytest.mark.parametrize("command", ["check config prometheus.yml", "test rules alerts_test.yml"])
def test_promtool_passes(command):
    result = promtool(*command.split())
    assert result.returncode == 0, result.stdout + result.stderr


def test_every_alert_is_tested_and_has_a_remedy_in_the_manual():
    rows = re.findall(r"^\| `(Anyshard\w+)` \| (\w+) \| .+ \| .{20,} \|$", MANUAL, re.MULTILINE)
    assert dict(rows) == {name: rule["labels"]["severity"] for name, rule in RULES.items()}
    tests = (PROMETHEUS / "alerts_test.yml").read_text()
    assert set(re.findall(r"\bAnyshard\w+", tests)) == RULES.keys()


def test_dashboards_follow_their_variables_and_panels_do_not_overlap():
    assert [dashboard["uid"] for dashboard in DASHBOARDS] == [
        "anyshard-cluster",
        "anyshard-serving",
    ]
    for dashboard in DASHBOARDS:
        cells = []
        for panel in dashboard["panels"]:
            assert panel["type"] == "row" or panel["datasource"]["uid"] == "${datasource}"
            x, y, w, h = (panel["gridPos"][key] for key in "xywh")
            cells += [(x + i, y + j) for i in range(w) for j in range(h)]
        assert len(set(cells)) == len(cells)
    for query, _ in dashboard_queries():
        chosen = re.findall(r'anyshard_\w+\{model_name="\$model", instance=~"\$instance"', query)
        assert len(chosen) == query.count("anyshard_") > 0, query


def test_prometheus_follows_a_loaded_cluster_through_the_loss_of_a_worker(tiny_model, tmp_path):
    with (
        Cluster(tiny_model, *FLAGS, "--workers", 3, "--tp", 3) as cluster,
        Cluster(tiny_model, *FLAGS, "--workers", 1) as empty,
        Prometheus(tmp_path, cluster.coordinator, empty.coordinator) as prometheus,
    ):
        workers = {name: cluster.add_worker(name) for name in ["kept", AWKWARD_NAME, "killed"]}
        cluster.await_ready(3)
        own, other = (urlsplit(one.coordinator.url).netloc for one in [cluster, empty])

        with cluster.load():
            for query, legend in dashboard_queries():
                for labels, _ in prometheus.await_data(expand(query)):
                    assert set(re.findall(r"{{(\w+)}}", legend)) <= labels.keys(), query
            for variable in DASHBOARDS[0]["templating"]["list"][1:]:
                series, label = re.fullmatch(
                    r"label_values\((.*), (\w+)\)", variable["query"]
                ).groups()
                expected = {"model": [MODEL, MODEL], "instance": [own, other]}
                prometheus.await_labels(expand(series), label, expected[variable["name"]])
            [ranks] = [query for query, legend in dashboard_queries() if legend == "ranks"]
            prometheus.await_data(f"{expand(ranks, own)} == 3")
            prometheus.await_data(f"{expand(ranks, other)} == 0")
            prometheus.await_labels("anyshard_rank_info", "worker", list(workers))
            prometheus.await_data("count(rate(anyshard_rank_sent_bytes_total[1m]) > 0) == 3")
            for rule in RULES.values():
                for name in re.findall(r"anyshard_\w+", rule["expr"]):
                    prometheus.await_data(name)
            assert not prometheus.query(RULES["AnyshardWorkerLost"]["expr"])

            workers.pop("killed").popen.kill()
            firing = 'ALERTS{alertname="AnyshardWorkerLost", alertstate="firing"}'
            prometheus.await_labels(firing, "instance", [own])
            prometheus.await_data("anyshard_recoveries_total == 1 and anyshard_ranks == 2")

        prometheus.await_labels(RULES["AnyshardWorkerNotReplaced"]["expr"], "instance", [own])
        prometheus.await_labels("anyshard_rank_info", "worker", list(workers))
        prometheus.await_labels("anyshard_rank_compute_seconds_total", "rank", ["0", "1"])
        for dashboard in DASHBOARDS:
            [annotation] = dashboard["annotations"]["list"]
            prometheus.await_labels(expand(annotation["expr"]), "instance", [own])
        # Joins must also hold while old and new holders of a rank are both in range.
        for query, _ in dashboard_queries():
            prometheus.query(expand(query))
        for rule in RULES.values():
            prometheus.query(rule["expr"])

        empty.coordinator.popen.kill()
        prometheus.await_labels(RULES["AnyshardCoordinatorDown"]["expr"], "instance", [other])


def test_the_manual_lists_the_series_and_vllms_names_are_copies(tiny_model):
    with Cluster(tiny_model, *FLAGS, "--workers", 1, "--vllm-metrics") as cluster:
        cluster.add_worker("only")
        cluster.await_ready(1)
        cluster.web.post("/v1/completions", json={"prompt": "Hello"}).raise_for_status()
        text = cluster.web.get("/metrics").text
    reference = MANUAL.split("\n## Metrics\n")[1]
    exported = set(re.findall(r"^# TYPE (\S+)", text, re.MULTILINE))
    own = {name.removeprefix("anyshard_") for name in exported if not name.startswith("vllm:")}
    tables = "".join(re.findall(r"^\| (?:`[^|]+)\|", reference.split("\n## ")[0], re.MULTILINE))
    assert set(re.findall(r"`(\w+)", tables)) == own

    samples = {}
    for family in text_string_to_metric_families(text):
        for sample in family.samples:
            samples.setdefault(sample.name, []).append((sample.labels, sample.value))
    # What the Kubernetes inference gateway, KEDA and production-stack's router read.
    read = ["num_requests_running", "num_requests_waiting", "kv_cache_usage_perc"]
    read += ["cache_config_info", "lora_requests_info", "time_to_first_token_seconds_bucket"]
    copies = {name: name for name in read} | {
        "gpu_cache_usage_perc": "kv_cache_usage_perc",
        "gpu_prefix_cache_queries_total": "prefix_cache_queries_total",
        "gpu_prefix_cache_hits_total": "prefix_cache_hits_total",
    }
    for theirs, ours in copies.items():
        assert samples[f"vllm:{theirs}"] == samples[f"anyshard_{ours}"]
    assert samples["vllm:generation_tokens_total"][0][1] > 0
