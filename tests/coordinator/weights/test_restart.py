"""What workers keep when the coordinator is restarted, and what they must not."""

import contextlib
import json
import shutil
import signal
import struct

from tests.coordinator.frontend.test_resume import resume_after
from tests.coordinator.weights.running import Running, fails
from tests.e2e.checkpoints import edit_json
from tests.e2e.clients import PROMPT
from tests.support.processes import Process, eventually


class Cluster(contextlib.ExitStack):
    """Workers that outlive their coordinators, which all have one command line."""

    def __init__(self, root, *flags):
        super().__init__()
        self._root, self._flags, self._port = root, flags, 0

    def coordinator(self):
        flags = [*self._flags, "--grpc-port", self._port]
        running = Running(self._root / "v0", *flags, root=self._root, command="coordinator")
        self._address = running.server.grpc_address
        self._port = self._address.rpartition(":")[2]
        return running

    def worker(self, *flags):
        return self.enter_context(Process("worker", "--coordinator", self._address, *flags))


def adapters(running):
    return {entry["name"]: entry["version"] for entry in running.rpc.status()["adapters"]}


def test_the_next_coordinator_serves_the_same_versions(root):
    modules = ["--lora-modules", f"kept={root / 'a'}", f"dropped={root / 'b'}"]
    with Cluster(root, "--tp", 2, *modules) as cluster:
        with cluster.coordinator() as first:
            cluster.worker()
            cluster.worker()
            first.server.ready()
            original = first.answer()
            first.update("v1", version="trained")
            first.admin("LoadAdapter", name="later", path="c")
            first.admin("UnloadAdapter", name="dropped")
            first.update("d", adapter="kept", version="second")
            answers = {name: first.answer(name) for name in ["", "kept", "later"]}
            listed = adapters(first)
        assert answers[""][1] != original[1]
        assert answers["kept"][0] == ("trained", "second")

        for _ in range(2):
            with cluster.coordinator() as again:
                again.server.ready()
                assert adapters(again) == listed
                assert {name: again.answer(name) for name in answers} == answers

        (root / "c" / "adapter_config.json").unlink()
        with cluster.coordinator() as last:
            last.server.ready().await_log("cannot go on with version .* of the adapter later")
            assert adapters(last) == {"kept": "second"}
            assert last.answer("kept") == answers["kept"]


def test_weights_that_are_gone_are_not_replaced_by_those_of_the_command_line(root):
    with Cluster(root, "--tp", 1, "--lora-modules", f"tuned={root / 'a'}") as cluster:
        with cluster.coordinator() as first:
            cluster.worker()
            first.server.ready()
            first.update("b", adapter="tuned")
            first.update("v1", version="7")
            trained = first.answer()
        (root / "v1").rename(root / "moved")
        shutil.rmtree(root / "b")

        for last in [False, True]:
            with cluster.coordinator() as again:
                eventually(lambda again=again: "were version 7" in again.rpc.status()["reason"])
                assert again.web.get("/health").status_code == 503
                with fails("UNAVAILABLE", "version 7.*v1.*with an update"):
                    again.answer()
                if last:
                    again.update("moved", version="7")
                    assert again.answer() == trained
                    assert adapters(again) == {}


REQUEST = {"prompt": PROMPT, "max_tokens": 8, "ignore_eos": True}


def test_a_stream_resumes_only_with_the_same_weights_and_settings(root):
    """The version is named alike each time, so it tells nothing."""

    def edited(name, file, **changes):
        edit_json(shutil.copytree(root / "v0", root / name) / file, **changes)
        return root / name

    def rest(running, folder):
        running.update(folder, version="latest")
        return running.rpc.generate(**REQUEST, resume=resume_after(whole[:3]))

    def check_refuses(running, folder):
        with fails("FAILED_PRECONDITION", "cannot be resumed"):
            rest(running, folder)

    rope = {"rope_type": "default", "rope_theta": 500.0}
    with Running(root / "v0", root=root) as running:
        running.update("v0", version="latest")
        whole = running.rpc.generate(**REQUEST)
        check_refuses(running, "v1")
        check_refuses(running, edited("rope", "config.json", rope_parameters=rope))
    for model, *flags in [
        [root / "v0", "--quantization", "int8"],
        [root / "v0", "--dtype", "auto"],
        [root / "v0", "--kv-cache-dtype", "fp8"],
        [edited("cooler", "generation_config.json", temperature=0.5)],
        [edited("terser", "generation_config.json", max_new_tokens=500)],
    ]:
        with Running(model, *flags, root=root) as running:
            check_refuses(running, "v0")
    with Running(root / "v1", "--tp", 2, root=root) as running:
        resumed = rest(running, shutil.copytree(root / "v0", root / "copy"))
    assert [part["token_ids"] for part in resumed] == [part["token_ids"] for part in whole[3:]]


def test_a_version_that_was_passed_over_does_not_come_back(root):
    with Cluster(root, "--tp", 1) as cluster:
        with cluster.coordinator() as first:
            witness = cluster.worker()
            first.server.ready()
            original = first.answer()
            first.update("v1", version="trained")
            first.answer()  # The worker has heard of the update before this step.
            witness.popen.send_signal(signal.SIGSTOP)

        with cluster.coordinator() as second:
            newcomer = cluster.worker()
            second.server.ready()
            witness.popen.send_signal(signal.SIGCONT)
            second.server.await_log("were version trained.* came too late")
            newcomer.popen.kill()
            assert second.answer() == original

        with cluster.coordinator() as third:
            third.server.ready()
            assert third.answer() == original


def overwrite_a_few_weights(folder):
    """Changes one weight of each layer's last matrix."""
    for path in folder.glob("*.safetensors"):
        content = bytearray(path.read_bytes())
        [length] = struct.unpack_from("<Q", content)
        for name, tensor in json.loads(content[8 : 8 + length]).items():
            if "down_proj" in name:
                assert tensor["dtype"] == "F32"
                begin, end = tensor["data_offsets"]
                struct.pack_into("<f", content, 8 + length + begin + (end - begin) // 20 * 4, 50)
        path.write_bytes(content)


def test_a_worker_without_files_takes_an_update_of_a_few_weights(root, tmp_path):
    (tmp_path / "empty").mkdir()
    with Cluster(root, "--tp", 1) as cluster, cluster.coordinator() as running:
        cluster.worker("--model-path", tmp_path / "empty")
        running.server.ready()
        (version, _), before = running.answer()
        overwrite_a_few_weights(root / "v0")
        assert running.update("v0").removeprefix("1-") != version.removeprefix("0-")
        assert running.answer()[1] != before
